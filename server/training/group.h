// The rules by which a group's ranks agree. proto/lossd/v1/training.proto documents the fields.

#ifndef LOSSD_SERVER_TRAINING_GROUP_H_
#define LOSSD_SERVER_TRAINING_GROUP_H_

#include <chrono>
#include <optional>
#include <set>
#include <utility>

#include "absl/functional/function_ref.h"
#include "server/devices/cancellation.h"
#include "server/training/optimizers.h"

namespace lossd::server {

struct Ticket {
  std::string group;
  int64_t step = 0;
  int rank = 0;
  int64_t epoch = 0;
  int64_t sequence = 0;
};

// How a step treats one parameter.
struct Setting {
  BoundOptions options;
  bool dense = false;
  bool zeros_if_none = false;
  bool with_norm = false;
};

// Of the parameters that a step takes, by name.
using Settings = std::map<std::string, Setting>;

enum class Rest : uint8_t { kNone, kAsZeros, kUncounted };

// A client's claim to be one of a group's ranks.
struct Seat {
  int rank = 0;
  int ranks = 1;
  std::string lease;  // May be empty.
  bool keep_gradients = false;
  Rest rest = Rest::kNone;
};

struct StateSummary {
  int64_t steps = 0;
  std::vector<std::string> tensors;
};

// What a barrier or a step gives.
struct Outcome {
  std::map<std::string, float> norms;
  std::map<std::string, StateSummary> updated;
  int64_t steps = 0;
};

struct Waiter {
  absl::AnyInvocable<void(Result<Outcome>)> answer;
  Cancellation cancellation;
};

// A barrier or a step that every rank has reached.
struct Round {
  struct Parameter {
    ResidentRef ref;
    std::vector<Terms> parts;  // In the order of the ranks. None if it has no gradient.
  };

  std::string group;
  const Optimizer* optimizer = nullptr;
  int ranks = 0;  // That count in the mean.
  std::optional<Settings> step;
  std::vector<Parameter> parameters;
  std::vector<Cancellation> waiters;  // Once all have left, it is not to begin.
};

// It does no work, takes no lock and calls no waiter: its owner takes the replies after a change,
// and calls them once that is safe.
class Group {
 public:
  using Clock = std::chrono::steady_clock;
  using Replies = std::vector<absl::AnyInvocable<void()>>;

  // `job` is as a Claimant's.
  Group(std::string id, const Optimizer& optimizer, int64_t steps, const void* job)
      : id_(std::move(id)), optimizer_(optimizer), steps_(steps), job_(job) {}

  const Optimizer& optimizer() const { return optimizer_; }
  // The first is what tickets carry, and the second what checkpoints keep.
  int64_t steps() const { return steps_; }
  int64_t recorded_steps() const { return steps_ + record_offset_; }
  void RecordSteps(int64_t steps) { record_offset_ = steps - steps_; }
  int ranks() const { return static_cast<int>(ranks_.size()); }
  // Names, by incarnation.
  const std::map<std::string, std::string>& parameters() const { return parameters_; }
  bool in_round() const { return in_round_; }
  bool in_step() const { return in_step_; }

  Replies TakeReplies() { return std::exchange(replies_, {}); }

  // Only these change a resident's `info.group`, and `parameters()` with it. Each is the last act
  // of a Store::Change.
  void Admit(StoredTensor& tensor);
  void Release(StoredTensor& tensor);
  void TakeFrom(Group& other, StoredTensor& tensor);
  // For a parameter that has left the store.
  void Forget(const Resident& resident);

  // Returns the rank's new epoch.
  Result<int64_t> Join(const Seat& seat, const Bookkeeping& bookkeeping);

  // Those of its ranks' clients, and of the one whose ticket has been accepted.
  std::set<std::string> Clients() const;
  const std::string& ClientOf(const Ticket& ticket) const { return ranks_[ticket.rank].lease; }
  bool HasGradientOf(const std::string& lease) const;
  bool WaitsToStep(const std::string& lease) const;

  // Frees the gradients of a client that is away. If it returns, its ranks are told.
  void DropGradientsOf(const std::string& lease);
  // For one that will not return.
  void RemoveClient(const std::string& lease);

  // The memory of the gradients.
  struct Holding {
    BufferPtr buffer;
    std::string lease;  // Empty for a sum of several ranks'.
    Clock::time_point since;
  };
  void AddHoldings(std::vector<Holding>& holdings) const;

  // The rank's gradients so far, of those incarnations. No earlier request can count after this.
  Result<Gradients> GradientsOf(const Ticket& ticket, const std::vector<std::string>& incarnations);
  // Replaces those that it is given, unless the ticket has been used.
  Status SetGradients(const Ticket& ticket, Gradients gradients);
  // With no names, of every parameter.
  Status ZeroGrad(const Ticket& ticket, const std::set<std::string>& names);

  // At a barrier or, with settings, at a step.
  void Arrive(const Ticket& ticket, std::optional<Settings> step, Clock::duration timeout,
              Waiter waiter);

  // If the ranks are ready for one, and none is running. Match each with a FinishRound, whose
  // `round` has each parameter's sum as its only part.
  std::optional<Round> StartRound(absl::FunctionRef<bool()> may_step);
  void FinishRound(const Round& round, Result<Outcome> outcome);

  // Lets go of the ranks that have left or waited too long. Returns whether any still wait.
  bool Expire();
  // Fails those that wait, and are in no round.
  void Dismiss(const Error& error);

 private:
  struct Arrival {
    std::optional<Settings> step;
    Clock::duration timeout;
    Clock::time_point since;
    int64_t sequence = 0;
    std::vector<Waiter> waiters;  // The request, and its retries.
    bool in_round = false;
  };

  struct Rank {
    bool IsReady() const { return arrival || rest != Rest::kNone; }

    int64_t epoch = 0;      // 0 until it joins.
    int64_t sequence = -1;  // Of the last request that counted.
    int64_t begun = -1;     // Of the last that read its gradients.
    std::string lease;
    Rest rest = Rest::kNone;
    Gradients gradients;
    std::vector<std::shared_ptr<void>> promises;  // Of room for the next, from a step until then.
    std::set<std::string> dropped;  // The parameters whose gradients went while it was away.
    std::optional<Arrival> arrival;
    std::optional<Outcome> last_outcome;  // If that request was a barrier or a step.
    bool stepped_last = false;
  };

  // False for a retry of the last request, and for the last step under any sequence number.
  Result<bool> IsNew(const Ticket& ticket, bool is_step = false) const;
  // For a request that changes gradients. False if it has counted already.
  Result<bool> Count(const Ticket& ticket);
  // What the ranks that have come to a step ask for, if they agree.
  Result<Settings> AgreedSettings() const;
  void UseUpGradients(Rank& rank, const Round& round) const;
  Violation Missing(Clock::duration timeout) const;
  void Reply(Waiter waiter, Result<Outcome> outcome);
  void Answer(Rank& rank, const Result<Outcome>& outcome);

  const std::string id_;
  const Optimizer& optimizer_;
  int64_t steps_;
  int64_t record_offset_ = 0;
  const void* const job_;
  Replies replies_;
  std::map<std::string, std::string> parameters_;
  std::vector<Rank> ranks_;
  Reservation records_;
  int64_t epochs_ = 0;
  bool in_round_ = false;
  bool in_step_ = false;
  Clock::time_point gradients_changed_;
  // The last barrier's sums, for the step to use. A change to a rank's gradient drops them.
  std::optional<Gradients> sums_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_GROUP_H_
