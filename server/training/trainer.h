#ifndef LOSSD_SERVER_TRAINING_TRAINER_H_
#define LOSSD_SERVER_TRAINING_TRAINER_H_

#include <condition_variable>
#include <deque>

#include "server/devices/device_times.h"
#include "server/runtime/timers.h"
#include "server/training/cadence.h"
#include "server/training/group.h"

namespace lossd::server {

// proto/lossd/v1/training.proto documents the fields.
struct JoinRequest {
  std::vector<ResidentRef> parameters;
  std::string optimizer;
  Seat seat;
  bool take = false;
};

struct Joined {
  Ticket ticket;  // The rank's first.
  int64_t recorded_steps = 0;
};

struct Hyperparameters {
  struct Override {
    Options options;
    bool dense = false;
    bool zeros_if_none = false;
    bool with_norm = false;
  };

  Options options;
  std::map<std::string, Override> overrides;
  bool only_overrides = false;
};

// All that a group has beside its residents, once its gradients are gone.
struct GroupState {
  const Optimizer* optimizer = nullptr;
  int64_t steps = 0;
};

// A job's named residents at one moment. No step changes them while `hold` lives.
struct Still {
  std::vector<StoredPtr> tensors;
  std::map<std::string, GroupState> groups;
  int64_t changes = 0;  // The store's count.
  std::shared_ptr<void> hold;
};

enum class Moment : uint8_t {
  kBetweenSteps,
  kBetweenTurns,  // Also, no trainer has stepped one of its groups and not yet another.
};

Status CheckTrainable(const Resident& resident);

// A job's groups. Thread-safe. No method but HoldStill waits: each `done` or waiter is called once,
// before the method returns or later on any thread.
class Trainer {
 public:
  template <class T>
  using Done = absl::AnyInvocable<void(Result<T>)>;

  Trainer(Store& store, DeviceTimes& times);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  void Join(JoinRequest request, const Cancellation& cancellation, Done<Joined> done);
  void Leave(const ResidentRef& ref, const Cancellation& cancellation, Done<Ok> done);
  Status RecordSteps(const std::string& group, int64_t steps);

  // A backward request adds to a copy of its rank's gradients, and sets them if it succeeds whole.
  Result<Gradients> GradientsOf(const Ticket& ticket, const std::vector<std::string>& incarnations);
  bool HasSeveralRanks(const std::string& group);
  Status SetGradients(const Ticket& ticket, Gradients gradients);
  // With no names, of every parameter.
  Status ZeroGrad(const Ticket& ticket, const std::vector<std::string>& names);

  // At a barrier or, with hyperparameters, at a step.
  void Arrive(const Ticket& ticket, const std::optional<Hyperparameters>& step,
              double timeout_seconds, Waiter waiter);

  // Fails for a frozen resident.
  Result<GroupState> StateOf(const Resident& parameter);
  // Waits for such a moment, and lets steps go on meanwhile. One caller at a time.
  Result<Still> HoldStill(Moment moment, const Cancellation& cancellation);
  // For a change that a checkpoint must not see half of. `granted` runs once none is being written,
  // and none starts while its argument lives.
  using Undisturbed = absl::AnyInvocable<void(std::shared_ptr<void>)>;
  void KeepOutCheckpoints(Undisturbed granted);
  // Inserts tensors into the store, all or none. Their `group` is a key of `groups`, or empty.
  Status Restore(std::vector<NewTensor> tensors, const std::map<std::string, GroupState>& groups);

  // For residents that a restore is to replace, or the job's deletion to free.
  void NoteTaken(const std::vector<StoredPtr>& residents);
  // Fails if the group, unless that is empty, has been taken so or is another boot's. A save by its
  // client would put other weights under the name meant for those that it trained.
  Status CheckHasTrainingOf(const std::string& group);

  // The leases of the clients that have joined each group.
  std::map<std::string, std::set<std::string>> Clients();
  std::vector<Group::Holding> Holdings();
  // As Group's, in every group.
  void DropGradientsOf(const std::string& lease);
  void RemoveClient(const std::string& lease);

  // From now on, a rank that would have to wait for another gets SHUTTING_DOWN.
  void Close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Which steps may start.
  enum class Gate : uint8_t { kOpen, kUntilNoTurnIsOpen, kOnlyToEndTurns, kClosed };

  Result<Group*> Find(const std::string& id);
  Result<Joined> JoinNow(const JoinRequest& request);
  // The group that a request joins, or nothing for a new one. It needs the lock.
  Result<std::string> ChooseGroup(const std::vector<Resident>& parameters,
                                  const Optimizer& optimizer, bool take);
  Status LeaveNow(const ResidentRef& ref);
  // Does nothing for a resident that has gone. It needs the lock.
  void Enrol(const Resident& resident, Group& group);
  void Forget(const Resident& resident);

  // Follows each change to a group that may answer a rank. It starts the next round if that is
  // ready, or ends the group if it is empty. The result is to be called without the lock.
  [[nodiscard]] Group::Replies Advance(const std::string& id);
  // These advance, unlock, and call the replies.
  void AdvanceOne(const std::string& id, Lock lock);
  void AdvanceAll(Lock lock);

  // Those that wait for KeepOutCheckpoints, if they may start. They are called without the lock.
  [[nodiscard]] Group::Replies StartEdits();
  bool IsBetweenSteps(const std::string& lease) const;
  bool MayStep(const Group& group) const;
  // What stands in the way of a moment. Each entry changes when its group or client steps.
  std::set<std::string> Obstacles(Moment moment) const;
  Status AwaitMoment(Moment moment, const Cancellation& cancellation, Lock& lock);

  Store& store_;
  DeviceTimes& times_;
  std::mutex mutex_;
  std::map<std::string, Group> groups_;
  std::map<std::string, Cadence> cadences_;  // By lease.
  std::deque<std::string> taken_;            // Groups, oldest first, until they are joined again.
  Gate gate_ = Gate::kOpen;
  std::vector<Undisturbed> waiting_edits_;
  std::set<int64_t> running_edits_;  // By their numbers.
  int64_t edits_ = 0;
  std::condition_variable stepped_;
  bool is_restoring_ = false;  // New groups are empty for a moment then.
  bool closed_ = false;
  // Runs while ranks wait, to find those that have left or waited too long.
  Timer watch_{[this] { AdvanceAll(Lock(mutex_)); }};
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_TRAINER_H_
