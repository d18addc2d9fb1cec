#ifndef LOSSD_SERVER_TRAINING_TRAINER_H_
#define LOSSD_SERVER_TRAINING_TRAINER_H_

#include <condition_variable>
#include <thread>

#include "server/training/group.h"

namespace lossd::server {

// proto/lossd/v1/training.proto documents the fields.
struct JoinRequest {
  std::vector<ResidentRef> parameters;
  std::string optimizer;
  int rank = 0;
  int ranks = 1;
};

struct Hyperparameters {
  Options options;
  std::map<std::string, Options> overrides;
};

// All that a group has beside its residents, once its gradients are gone.
struct GroupState {
  const Optimizer* optimizer = nullptr;
  int64_t steps = 0;
};

Status CheckTrainable(const Resident& resident);

// The server's groups. Thread-safe. No method waits: each `done` or waiter is called once, before
// the method returns or later on any thread.
class Trainer {
 public:
  template <class T>
  using Done = absl::AnyInvocable<void(Result<T>)>;

  explicit Trainer(Store& store);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  // `done` gets the rank's first ticket.
  void Join(JoinRequest request, Done<Ticket> done);
  void Leave(const ResidentRef& ref, Done<Ok> done);
  void ResetState(const ResidentRef& ref, int64_t steps, const std::vector<std::string>& keep,
                  Done<Ok> done);

  // A backward request adds to a copy of its rank's gradients, and sets them if it succeeds whole.
  Result<Gradients> GradientsOf(const Ticket& ticket);
  Status SetGradients(const Ticket& ticket, Gradients gradients);
  // With no names, of every parameter.
  Status ZeroGrad(const Ticket& ticket, const std::vector<std::string>& names);

  // At a barrier or, with hyperparameters, at a step.
  void Arrive(const Ticket& ticket, const std::optional<Hyperparameters>& step,
              double timeout_seconds, Waiter waiter);

  // Fails for a frozen resident.
  Result<GroupState> StateOf(const Resident& parameter);
  // Inserts tensors into the store, all or none. Their `group` is a key of `groups`, or empty.
  Status Restore(std::vector<NewTensor> tensors, const std::map<std::string, GroupState>& groups);

  // From now on, a rank that would have to wait for another gets SHUTTING_DOWN.
  void Close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  Result<Group*> Find(const std::string& id);
  Result<Ticket> JoinNow(const JoinRequest& request);
  void Change(const ResidentRef& ref, std::function<Status(StoredTensor&)> change, Done<Ok> done);
  void Forget(const Resident& resident);
  // Starts the group's next round if it is ready, or ends the group if it is empty. The result is
  // to be called without the lock.
  Group::Replies Advance(const std::string& id);
  void Watch();

  Store& store_;
  std::mutex mutex_;
  std::condition_variable rank_waits_;
  Group::Replies replies_;
  std::map<std::string, Group> groups_;
  bool closed_ = false;
  std::thread watcher_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_TRAINER_H_
