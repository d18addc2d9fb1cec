#ifndef LOSSD_SERVER_JOBS_JOB_H_
#define LOSSD_SERVER_JOBS_JOB_H_

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/training/trainer.h"

namespace lossd::server {

inline constexpr char kDefaultJob[] = "default";

// Who asks for something that could undo another client's training.
struct Authority {
  std::string lease;
  bool force = false;
};

// The residents, groups and clients that go under one name. Thread-safe.
class Job {
 public:
  // A client that is away, and the bytes that it holds on some device.
  struct Absentee {
    std::string lease;
    Leases::Lease state;
    int64_t bytes = 0;
  };

  Job(std::string name, const Bookkeeping& bookkeeping, Store& loaded,
      Leases::Clock::duration lease_grace);

  const std::string& name() const { return name_; }
  Store& store() { return store_; }
  Trainer& trainer() { return trainer_; }
  Leases& leases() { return leases_; }
  DeviceTimes& times() { return times_; }

  // Frees all that a client has.
  void EndLease(const std::string& lease);

  // Frees all residents, unless another client trains one.
  Status Clear(const Authority& authority);
  bool IsIdle();

  // Fails if another live client trains any of `residents`. `deed` is what would be done to them,
  // such as "the restore would replace".
  Status CheckNobodyTrains(const std::vector<StoredPtr>& residents, const Authority& authority,
                           const std::string& deed);

  // A job whose state could not be restored serves nothing, and is not saved, until it is let go.
  void Suspend(std::optional<Error> cause);
  Status CheckNotSuspended() const;

  JobUsage Usage();
  // With no device, their bytes are those of their residents' records.
  std::vector<Absentee> Absentees(const Device* device);
  // Of the gradients there that a live trainer is about to use up.
  int64_t FreshGradientBytes(const Device& device);

 private:
  bool Lapse(const std::string& lease);

  const std::string name_;
  mutable std::mutex mutex_;
  std::optional<Error> suspension_;
  DeviceTimes times_;
  Store store_;
  Trainer trainer_;
  Leases leases_;  // Last: its timer uses the others.
};

// With a row for each device where any of `residents` has bytes.
JobUsage UsageOf(const std::string& name, const std::vector<StoredPtr>& residents);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_JOBS_JOB_H_
