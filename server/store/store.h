#ifndef LOSSD_SERVER_STORE_STORE_H_
#define LOSSD_SERVER_STORE_STORE_H_

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "lossd/types.h"
#include "server/runtime/tensor_memory.h"
#include "server/store/access.h"
#include "server/store/leases.h"

namespace lossd::server {

inline constexpr size_t kMaxRank = 16;  // Of any tensor.

// proto/lossd/v1/residents.proto documents the fields.
struct Naming {
  std::string name;
  std::string lease;
  bool replace = false;
  std::string origin;
};

// What a parameter's optimizer keeps between steps.
struct OptimizerState {
  struct Tensor {
    Shape shape;
    TensorMemory memory;  // Of float32, in the parameter's layout.
  };

  int64_t steps = 0;
  std::map<std::string, Tensor> tensors;
};

// A resident as it was at one moment. Holding it keeps its memory alive, whatever happens to its
// name. A step changes the bytes in place, so read them only with Access.
struct StoredTensor {
  bool BelongsInCheckpoints() const { return !info.leased && !info.read_only; }

  // Fails if it is `lost`, or if a device of its shards has failed. It blames the argument `field`.
  Status CheckWhole(const std::string& field) const;

  // Of its values, and of its optimizer's tensors.
  std::vector<BufferPtr> Buffers() const;

  // Says that the values have changed.
  void CountVersion();

  Resident info;
  std::string lease;
  TensorMemory values;
  OptimizerState optimizer;
  bool lost = false;                    // A device failed in the middle of its group's step.
  bool trained = false;                 // A step has changed it.
  std::shared_ptr<Reservation> record;  // What it costs the host, beside its bytes.
};

using StoredPtr = std::shared_ptr<const StoredTensor>;

struct NewTensor {
  Naming naming;
  DType dtype = {};
  Shape shape;
  TensorMemory values;  // Already filled.

  // For a tensor from a file.
  std::string digest;  // Makes it read-only, and is its incarnation on every server.
  int64_t version = 1;
  std::string revision;
  std::string group;
  OptimizerState optimizer;
};

// The host's memory for the records of residents and groups, which all jobs share. Thread-safe.
class Bookkeeping {
 public:
  // Of one resident, with what a checkpoint needs while it is written.
  static constexpr int64_t kResidentBytes = 4 << 10;
  static constexpr int64_t kRankBytes = 512;

  // Whether the records of that many bytes will come free. It may free them.
  using Relief = std::function<bool(int64_t bytes)>;

  explicit Bookkeeping(int64_t limit, Relief relief = nullptr)
      : budget_(std::make_shared<MemoryBudget>("", limit)), relief_(std::move(relief)) {}

  Result<Reservation> Reserve(int64_t bytes) const;
  // Turns Reserve's refusal into one that is worth another try, if it is. Hold no lock.
  Error Relieve(Error refusal, int64_t bytes) const;
  Reservation Overdraw(int64_t bytes) const { return budget_->Overdraw(bytes); }

 private:
  std::shared_ptr<MemoryBudget> budget_;
  Relief relief_;
};

// A job's residents, by name. Every change is whole or absent. Thread-safe.
class Store {
 public:
  // `loaded` has the read-only residents, which this one shows as its own. Without `leases`, every
  // resident needs a name.
  explicit Store(Bookkeeping bookkeeping, Store* loaded = nullptr, Leases* leases = nullptr);

  // Whether Insert would take this naming now, so that work need not be done in vain.
  Status CheckNaming(const Naming& naming) const;

  // Adds all of the tensors, or none.
  Result<std::vector<StoredPtr>> Insert(std::vector<NewTensor> tensors);

  // As Insert, for what a checkpoint holds: no limit on their number keeps them out.
  Result<std::vector<StoredPtr>> Restore(std::vector<NewTensor> tensors);

  // A failure is blamed on the argument `field`.
  Result<StoredPtr> Find(const ResidentRef& ref, const std::string& field = "name") const;

  // Replaces a resident with what `change` makes of a copy of it, unless that fails. `change` must
  // not use the store. The `info`'s devices and shards follow the values.
  Result<StoredPtr> Change(const ResidentRef& ref, absl::FunctionRef<Status(StoredTensor&)> change);

  Status Delete(const ResidentRef& ref);
  // `chosen` must not use the store. It sees no loaded resident.
  void DeleteIf(absl::FunctionRef<bool(const StoredTensor&)> chosen);

  // At most `limit` of those whose names start with `prefix` and sort after `after`.
  std::vector<StoredPtr> List(const std::string& prefix, const std::string& after,
                              size_t limit) const;

  // Without the loaded ones.
  std::vector<StoredPtr> Own() const;
  bool IsEmpty() const;

  void TouchLease(const std::string& lease) { leases_->Touch(lease); }
  const Bookkeeping& bookkeeping() const { return bookkeeping_; }
  Access& access() { return *access_; }

  // Grows whenever a named resident comes, changes or goes.
  int64_t changes() const;
  // For what is saved with a resident and kept elsewhere, as its group's steps are.
  void CountChange(const std::string& name);

  // A restore writes into the memory of the residents that it replaces, and is counted before
  // any call can use them again.
  int64_t restores() const { return restores_; }
  void CountRestore() { ++restores_; }

  // Unlike any other that this or another server gives.
  std::string NewId();
  bool HasGiven(const std::string& id) const { return id.starts_with(boot_id_); }

  // `listener` gets each resident that is deleted or replaced, with the store's lock free.
  void OnRemoval(std::function<void(const Resident&)> listener);

 private:
  bool IsLoaded(const std::string& name) const;
  Status CheckNamingLocked(const Naming& naming) const;
  Result<std::vector<StoredPtr>> Add(std::vector<NewTensor> tensors, bool is_limited);
  Result<StoredPtr> FindLocked(const ResidentRef& ref, const std::string& field) const;
  Violation NotFound(const ResidentRef& ref, const std::string& field) const;
  void AddNamesNear(const std::string& name, std::vector<std::string>& names) const;
  std::shared_ptr<StoredTensor> MakeStored(NewTensor tensor);
  void Announce(const std::vector<StoredPtr>& removed);

  const std::string boot_id_;  // Starts every incarnation that this store gives out.
  const Bookkeeping bookkeeping_;
  Store* const loaded_;
  Leases* const leases_;
  mutable std::mutex mutex_;
  std::map<std::string, StoredPtr> tensors_;
  int64_t changes_ = 0;
  std::atomic<int64_t> restores_ = 0;
  std::atomic<uint64_t> ids_ = 0;
  const std::shared_ptr<Access> access_ = std::make_shared<Access>();
  std::mutex listener_mutex_;
  std::function<void(const Resident&)> listener_;
};

Status CheckLeaseId(const std::string& lease);

// Fails for a read-only resident. `deed` is what cannot be done to it, such as "deleted".
Status CheckWritable(const Resident& resident, const std::string& deed);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STORE_STORE_H_
