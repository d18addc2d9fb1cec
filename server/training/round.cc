#include "server/training/round.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/runtime/phase.h"
#include "server/store/memory_errors.h"

namespace lossd::server {
namespace {

// A parameter that has a gradient, or is stepped without one. Each vector has an entry for each
// shard, which only that shard's tasks write.
struct Work {
  Work(Round::Parameter& of, StoredTensor stored)
      : parameter(&of),
        tensor(std::move(stored)),
        ranges(tensor.values.layout().Ranges(RowsOf(tensor.info.shape).count)),
        sums(ranges.size()),
        squares(ranges.size()),
        statuses(ranges.size(), Ok{}) {}

  Device& device(size_t shard) const { return *tensor.values.buffers[shard]->device; }
  int64_t width() const { return RowsOf(tensor.info.shape).width; }

  Round::Parameter* parameter;
  StoredTensor tensor;
  std::vector<RowRange> ranges;
  std::vector<Gradient> sums;
  std::vector<BufferPtr> squares;
  std::vector<std::vector<Kernel>> updates;
  std::vector<Status> statuses;
  float norm = 0;
  bool needs_every_row = false;
};

Status SumRanks(Work& work, size_t shard, Stream& stream) {
  const Rows rows = {work.ranges[shard].count, work.width()};
  Device& device = work.device(shard);
  std::vector<Gradient> by_rank;
  for (const Terms& all : work.parameter->parts) {
    LOSSD_ASSIGN_OR_RETURN(std::vector<Gradient> terms,
                           TermsOfRows(all, work.ranges[shard], rows.width, device));
    // One that is parked stays so until it is added.
    LOSSD_ASSIGN_OR_RETURN(
        by_rank.emplace_back(),
        terms.size() == 1 ? terms[0] : Sum(std::move(terms), rows, device, stream));
  }
  const auto is_dense = [](const Gradient& part) { return part.rows == nullptr; };
  const bool lacks_rows = work.needs_every_row && std::ranges::none_of(by_rank, is_dense);
  if (by_rank.empty() && !lacks_rows) return Ok{};
  LOSSD_ASSIGN_OR_RETURN(work.sums[shard],
                         (lacks_rows ? DenseSum : Sum)(std::move(by_rank), rows, device, stream));
  return Ok{};
}

Status SumAndSquare(Work& work, size_t shard, Stream& stream) {
  LOSSD_RETURN_IF_ERROR(SumRanks(work, shard, stream));
  LOSSD_ASSIGN_OR_RETURN(work.squares[shard], RowSquares(work.sums[shard], work.width(), stream));
  return Ok{};
}

Status FindNorm(Work& work, size_t shard, Stream& stream) {
  LOSSD_ASSIGN_OR_RETURN(work.norm, Norm(work.squares, work.device(shard), stream));
  return Ok{};
}

Status UpdateShard(Work& work, size_t shard, Stream& stream) {
  for (const Kernel& kernel : work.updates[shard]) stream.Launch(kernel, {});
  return stream.Finish();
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
  using Action = Status (*)(Work&, size_t shard, Stream&);

  void Gather() {
    for (Round::Parameter& parameter : round_.parameters) {
      const Result<StoredPtr> stored = store_.Find(parameter.ref);
      if (!stored.ok()) return Finish(stored.error());
      const bool has_left = (*stored)->info.group != round_.group;
      if (has_left) parameter.parts.clear();
      const Setting* const setting = round_.step ? &round_.step->at(parameter.ref.name) : nullptr;
      const bool takes_zeros = !has_left && setting != nullptr && setting->zeros_if_none;
      if (parameter.parts.empty() && !takes_zeros) continue;
      works_.emplace_back(parameter, **stored).needs_every_row =
          setting != nullptr && setting->dense && round_.optimizer->MovesIdleRows(setting->options);
    }
    OnShards(round_.step ? SumRanks : SumAndSquare, &Runner::AfterSumming);
  }

  void AfterSumming() {
    if (const Status status = FirstFailure(); !status.ok()) return Finish(status.error());
    for (const Work& work : works_) {
      Terms sum;
      for (const RowRange& rows : work.ranges) sum.push_back({rows, {work.sums[sum.size()]}});
      work.parameter->parts = {std::move(sum)};
    }
    if (std::ranges::all_of(round_.waiters, &Cancellation::IsCancelled))
      return Finish(round_.waiters[0].Check().error());
    if (!round_.step) return OnShards(FindNorm, &Runner::AfterNorms, /*most_shards=*/1);
    if (const Status status = PrepareUpdates(); !status.ok()) return Finish(status.error());
    OnShards(UpdateShard, &Runner::AfterUpdating);
  }

  void AfterNorms() {
    if (const Status status = FirstFailure(); !status.ok()) return Finish(status.error());
    Outcome outcome;
    for (const Work& work : works_)
      outcome.norms[work.tensor.info.name] = work.norm / static_cast<float>(round_.ranks);
    Finish(outcome);
  }

  Status PrepareUpdates() {
    const ActingFor acting(claimant_);
    for (Work& work : works_) {
      auto updates = round_.optimizer->PrepareStep(
          work.tensor, round_.step->at(work.tensor.info.name).options, work.sums, round_.ranks);
      if (!updates.ok()) return Explain(work, updates.error(), MemoryPart::kState);
      work.updates = *std::move(updates);
    }
    return Ok{};
  }

  // A parameter that has been deleted meanwhile needs no change.
  void AfterUpdating() {
    const Status status = FirstFailure();
    Outcome outcome;
    for (const Work& work : works_) {
      const OptimizerState& state = work.tensor.optimizer;
      const auto names = std::views::keys(state.tensors);
      outcome.updated[work.tensor.info.name] = {state.steps, {names.begin(), names.end()}};
      std::ignore = store_.Change(work.parameter->ref, [&](StoredTensor& tensor) -> Status {
        tensor.optimizer = state;
        tensor.lost = !status.ok();
        tensor.trained = true;
        tensor.CountVersion();
        return Ok{};
      });
    }
    Finish(status.ok() ? Result<Outcome>(std::move(outcome)) : status.error());
  }

  void OnShards(Action action, void (Runner::*next)(), size_t most_shards = SIZE_MAX) {
    Phase phase;
    for (Work& work : works_) {
      for (size_t shard = 0; shard < std::min(most_shards, work.ranges.size()); ++shard) {
        ready_[&work.device(shard)] = Clock::now();
        phase.Add(work.device(shard), [this, action, &work, shard](const DeviceTurn& turn) {
          Perform(action, work, shard, *turn);
          return TaskState::kDone;
        });
      }
    }
    std::move(phase).Run({}, std::bind_front(next, shared_from_this()));
  }

  // The wait behind the round's own work on the device is not queue time.
  void Perform(Action action, Work& work, size_t shard, Stream& stream) {
    const ActingFor acting(claimant_);
    Clock::time_point& ready = ready_.at(&work.device(shard));
    const Clock::time_point started = Clock::now();
    work.statuses[shard] = action(work, shard, stream);
    const Seconds queued = started - std::exchange(ready, Clock::now());
    times_.Add(work.device(shard), queued, ready - started);
  }

  Status FirstFailure() const {
    for (const Work& work : works_) {
      for (const Status& status : work.statuses) {
        if (!status.ok()) return Explain(work, status.error(), MemoryPart::kGradient);
      }
    }
    return Ok{};
  }

  Violation Explain(const Work& work, const Error& error, MemoryPart part) const {
    const Resident& info = work.tensor.info;
    const Status whole = work.tensor.CheckWhole(info.name);
    Violation violation =
        ForPart(whole.ok() ? error : whole.error(), part, DescribeResident(info.name, info.origin))
            .violations[0];
    violation.arguments = {info.name};
    if (violation.reason != reason::kDeviceFailed) return violation;
    violation.message = absl::StrCat(round_.step ? "the step of " : "the gradient of ",
                                     Quote(info.name), ": ", violation.message);
    return violation;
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
