#include "server/training/round.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/runtime/phase.h"
#include "server/store/memory_errors.h"

namespace lossd::server {
namespace {

// A parameter that has a gradient. Only its device's tasks write to it.
struct Work {
  Round::Parameter* parameter;
  StoredTensor tensor;
  float norm = 0;
  Kernel update;
  Status status = Ok{};
};

Result<Gradient> SumOfRanks(const Work& work, Stream& stream) {
  const Shape& shape = work.tensor.info.shape;
  Device& device = *work.tensor.replicas[0]->device;
  std::vector<Gradient> by_rank;
  for (const Terms& terms : work.parameter->parts) {
    LOSSD_ASSIGN_OR_RETURN(by_rank.emplace_back(), Sum(terms, shape, device, stream));
  }
  return Sum(std::move(by_rank), shape, device, stream);
}

class Runner : public std::enable_shared_from_this<Runner> {
 public:
  Runner(Store& store, DeviceTimes& times, Round round, FinishRound finish)
      : store_(store), times_(times), round_(std::move(round)), finish_(std::move(finish)) {}

  void Start() {
    std::vector<std::string> changed;
    for (const Round::Parameter& parameter : round_.parameters) {
      if (round_.step) changed.push_back(parameter.ref.name);
    }
    store_.access().Acquire(Access::Mode::kChange, changed,
                            [self = shared_from_this()](Access::Grant grant) {
                              self->grant_ = std::move(grant);
                              self->Gather();
                            });
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Action = Status (Runner::*)(Work&, Stream&) const;

  void Gather() {
    for (Round::Parameter& parameter : round_.parameters) {
      const Result<StoredPtr> stored = store_.Find(parameter.ref);
      if (!stored.ok()) return Finish(stored.error());
      if ((*stored)->info.group != round_.group) parameter.parts.clear();
      if (!parameter.parts.empty()) works_.push_back({&parameter, **stored});
    }
    OnDevices(&Runner::Prepare, &Runner::AfterPreparing);
  }

  Status Prepare(Work& work, Stream& stream) const {
    const Resident& info = work.tensor.info;
    const auto blaming = [&](MemoryPart part, auto result) -> decltype(result) {
      if (result.ok()) return result;
      return ForPart(std::move(result).error(), part, DescribeResident(info.name, info.origin));
    };
    LOSSD_ASSIGN_OR_RETURN(const Gradient sum,
                           blaming(MemoryPart::kGradient, SumOfRanks(work, stream)));
    work.parameter->parts = {{sum}};
    if (!round_.step) {
      LOSSD_ASSIGN_OR_RETURN(work.norm,
                             blaming(MemoryPart::kGradient, Norm(sum, info.shape, stream)));
      return Ok{};
    }
    LOSSD_ASSIGN_OR_RETURN(
        work.update, blaming(MemoryPart::kState,
                             round_.optimizer->PrepareStep(work.tensor, round_.step->at(info.name),
                                                           sum, round_.ranks, stream)));
    return stream.Finish();
  }

  void AfterPreparing() {
    if (const Status status = FirstFailure(); !status.ok()) return Finish(status.error());
    if (std::ranges::all_of(round_.waiters, &Cancellation::IsCancelled))
      return Finish(round_.waiters[0].Check().error());
    if (round_.step) return OnDevices(&Runner::Update, &Runner::AfterUpdating);
    Outcome outcome;
    for (const Work& work : works_)
      outcome.norms[work.tensor.info.name] = work.norm / static_cast<float>(round_.ranks);
    Finish(outcome);
  }

  Status Update(Work& work,
                Stream& stream) const {  // NOLINT(readability-convert-member-functions-to-static)
    stream.Launch(work.update, {});
    return stream.Finish();
  }

  // A parameter that has been deleted meanwhile needs no change.
  void AfterUpdating() {
    const Status status = FirstFailure();
    for (const Work& work : works_) {
      std::ignore = store_.Change(work.parameter->ref, [&](StoredTensor& tensor) -> Status {
        tensor.optimizer = work.tensor.optimizer;
        tensor.lost = !status.ok();
        tensor.trained = true;
        tensor.CountVersion();
        return Ok{};
      });
    }
    Finish(status.ok() ? Result<Outcome>(Outcome{}) : status.error());
  }

  void OnDevices(Action action, void (Runner::*next)()) {
    Phase phase;
    for (Work& work : works_) {
      Device& device = *work.tensor.replicas[0]->device;
      ready_[&device] = Clock::now();
      phase.Add(device, [this, action, &work](const DeviceTurn& turn) {
        Perform(action, work, *turn);
        return TaskState::kDone;
      });
    }
    std::move(phase).Run({}, std::bind_front(next, shared_from_this()));
  }

  // The wait behind the round's own work on the device is not queue time.
  void Perform(Action action, Work& work, Stream& stream) {
    const ActingFor acting(claimant_);
    const Device& device = *work.tensor.replicas[0]->device;
    Clock::time_point& ready = ready_.at(&device);
    const Clock::time_point started = Clock::now();
    work.status = (this->*action)(work, stream);
    const Seconds queued = started - std::exchange(ready, Clock::now());
    times_.Add(device, queued, ready - started);
  }

  Status FirstFailure() const {
    for (const Work& work : works_) {
      if (work.status.ok()) continue;
      Violation violation = work.status.error().violations[0];
      violation.arguments = {work.tensor.info.name};
      if (violation.reason != reason::kDeviceFailed) return violation;
      violation.message = absl::StrCat(round_.step ? "the step of " : "the gradient of ",
                                       Quote(work.tensor.info.name), ": ", violation.message);
      return violation;
    }
    return Ok{};
  }

  // Frees what it holds before any rank hears back.
  void Finish(Result<Outcome> outcome) {
    works_.clear();
    Group::Replies replies = finish_(round_, std::move(outcome));
    round_ = {};
    grant_.reset();
    for (auto& reply : replies) reply();
  }

  Store& store_;
  DeviceTimes& times_;
  const Claimant claimant_ = Claimant::New(&store_);
  std::map<const Device*, Clock::time_point> ready_;
  Round round_;
  FinishRound finish_;
  Access::Grant grant_;
  std::vector<Work> works_;
};

}  // namespace

void RunRound(Store& store, DeviceTimes& times, Round round, FinishRound finish) {
  std::make_shared<Runner>(store, times, std::move(round), std::move(finish))->Start();
}

}  // namespace lossd::server
