#include "server/training/round.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/runtime/phase.h"
#include "server/store/memory_errors.h"
#include "server/training/batches.h"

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
        kernels(ranges.size()),
        statuses(ranges.size(), Ok{}) {}

  Device& device(size_t shard) const { return *tensor.values.buffers[shard]->device; }
  int64_t width() const { return RowsOf(tensor.info.shape).width; }

  Round::Parameter* parameter;
  StoredTensor tensor;
  std::vector<RowRange> ranges;
  std::vector<Gradient> sums;
  std::vector<std::vector<Kernel>> kernels;
  std::vector<Status> statuses;
  float norm = 0;
  bool needs_norm = false;
  bool needs_every_row = false;
};

// A batch, with the shard that its failure is laid to.
template <class Batch>
struct Blamed {
  Work* work;
  size_t shard;
  Batch batch;
};

Status SumRanks(Work& work, size_t shard, Stream& stream) {
  const Rows rows = {work.ranges[shard].count, work.width()};
  Device& device = work.device(shard);
  std::vector<Gradient> by_rank;
  for (const Terms& all : work.parameter->parts) {
    LOSSD_ASSIGN_OR_RETURN(std::vector<Gradient> terms,
                           TermsOfRows(all, work.ranges[shard], rows.width, device, stream));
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

// Has each shard's kernels write its rows' squares: its update, if that goes by those rows.
Status AddSquares(Work& work, NormBatch& norms) {
  const auto rows_of = [&](const Gradient& sum) { return work.width() == 0 ? 0 : sum.count; };
  int64_t all_rows = 0;
  for (const Gradient& sum : work.sums) all_rows += rows_of(sum);
  std::vector<BufferPtr> squares;
  for (size_t shard = 0; shard < work.sums.size(); ++shard) {
    const int64_t rows = rows_of(work.sums[shard]);
    LOSSD_ASSIGN_OR_RETURN(squares.emplace_back(),
                           work.device(shard).ReserveAndAllocate((shard == 0 ? all_rows : rows) *
                                                                 int64_t{sizeof(float)}));
    if (rows == 0) continue;
    std::vector<Kernel>& own = work.kernels[shard];
    auto* update = own.empty() ? nullptr : std::get_if<kernels::Update>(&own.back());
    if (update == nullptr || update->count != rows) {
      const kernels::Update measure = {.rule = kernels::UpdateRule::kNone,
                                       .gradient = work.sums[shard].floats(),
                                       .count = rows,
                                       .width = work.width(),
                                       .terms = work.sums[shard].terms()};
      update = &std::get<kernels::Update>(*own.insert(own.begin(), measure));
    }
    update->squares = reinterpret_cast<float*>(squares.back()->address());
  }
  norms.Add(std::move(squares), rows_of(work.sums[0]), work.norm);
  return Ok{};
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
  using Action = absl::AnyInvocable<Status(Stream&)>;
  using BatchKey = std::tuple<Device*, kernels::UpdateRule, int64_t>;  // The last is the width.

  void Gather() {
    for (Round::Parameter& parameter : round_.parameters) {
      const Result<StoredPtr> stored = store_.Find(parameter.ref);
      if (!stored.ok()) return Finish(stored.error());
      const bool has_left = (*stored)->info.group != round_.group;
      if (has_left) parameter.parts.clear();
      const Setting* const setting = round_.step ? &round_.step->at(parameter.ref.name) : nullptr;
      const bool takes_zeros = !has_left && setting != nullptr && setting->zeros_if_none;
      if (parameter.parts.empty() && !takes_zeros) continue;
      Work& work = works_.emplace_back(parameter, **stored);
      work.needs_norm = setting == nullptr || setting->with_norm;
      work.needs_every_row =
          setting != nullptr && setting->dense && round_.optimizer->MovesIdleRows(setting->options);
    }
    Phase phase;
    for (Work& work : works_) {
      for (size_t shard = 0; shard < work.ranges.size(); ++shard)
        AddTask(phase, work, shard, std::bind_front(SumRanks, std::ref(work), shard));
    }
    Run(std::move(phase), &Runner::AfterSumming);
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
    if (const Status status = Prepare(); !status.ok()) return Finish(status.error());
    RunBatches(updates_, &Runner::AfterUpdating);
  }

  Status Prepare() {
    const ActingFor acting(claimant_);
    for (Work& work : works_) {
      if (round_.step) {
        auto kernels = round_.optimizer->PrepareStep(
            work.tensor, round_.step->at(work.tensor.info.name).options, work.sums, round_.ranks);
        if (!kernels.ok()) return Explain(work, kernels.error(), MemoryPart::kState);
        work.kernels = *std::move(kernels);
      }
      if (work.needs_norm) {
        const Status added =
            AddSquares(work, norms_.try_emplace(&work.device(0), &work, 0).first->second.batch);
        if (!added.ok()) return Explain(work, added.error(), MemoryPart::kGradient);
      }
      for (size_t shard = 0; shard < work.ranges.size(); ++shard) AddToBatches(work, shard);
    }
    LOSSD_RETURN_IF_ERROR(PrepareBatches(updates_));
    return PrepareBatches(norms_);
  }

  // A fill joins the batch of the update that follows it.
  void AddToBatches(Work& work, size_t shard) {
    BatchKey key = {&work.device(shard), kernels::UpdateRule::kNone, 0};
    for (const Kernel& kernel : std::views::reverse(work.kernels[shard])) {
      if (const auto* const update = std::get_if<kernels::Update>(&kernel))
        key = {&work.device(shard), update->rule, update->width};
      updates_.try_emplace(key, &work, shard).first->second.batch.Add(kernel);
    }
  }

  template <class Batches>
  Status PrepareBatches(Batches& batches) {
    for (auto& [work, shard, batch] : std::views::values(batches)) {
      const Status status = batch.Prepare(work->device(shard));
      if (!status.ok()) return Explain(*work, status.error(), MemoryPart::kGradient);
    }
    return Ok{};
  }

  template <class Batches>
  void RunBatches(const Batches& batches, void (Runner::*next)()) {
    Phase phase;
    for (const auto& each : std::views::values(batches))
      AddTask(phase, *each.work, each.shard,
              [&each](Stream& stream) { return each.batch.Run(stream); });
    Run(std::move(phase), next);
  }

  void AfterUpdating() { FirstFailure().ok() ? RunBatches(norms_, &Runner::Conclude) : Conclude(); }

  // A parameter that has been deleted meanwhile needs no change.
  void Conclude() {
    const Status status = FirstFailure();
    Outcome outcome;
    for (const Work& work : works_) {
      if (work.needs_norm)
        outcome.norms[work.tensor.info.name] = work.norm / static_cast<float>(round_.ranks);
      if (!round_.step) continue;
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

  // The wait behind the round's own work on the device is not queue time.
  void AddTask(Phase& phase, Work& work, size_t shard, Action action) {
    Device& device = work.device(shard);
    Clock::time_point& ready = ready_[&device] = Clock::now();
    phase.Add(device, [this, &device, &ready, &status = work.statuses[shard],
                       action = std::move(action)](const DeviceTurn& turn) mutable {
      const ActingFor acting(claimant_);
      const Clock::time_point started = Clock::now();
      if (Status outcome = action(*turn); !outcome.ok()) status = std::move(outcome);
      const Seconds queued = started - std::exchange(ready, Clock::now());
      times_.Add(device, queued, ready - started);
      return TaskState::kDone;
    });
  }

  void Run(Phase phase, void (Runner::*next)()) {
    std::move(phase).Run({}, std::bind_front(next, shared_from_this()));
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
    updates_.clear();
    norms_.clear();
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
  std::map<BatchKey, Blamed<UpdateBatch>> updates_;
  std::map<Device*, Blamed<NormBatch>> norms_;
};

}  // namespace

void RunRound(Store& store, DeviceTimes& times, Round round, FinishRound finish) {
  std::make_shared<Runner>(store, times, std::move(round), std::move(finish))->Start();
}

}  // namespace lossd::server
