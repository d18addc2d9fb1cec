#include "server/engine/computation.h"

#include <functional>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/engine/accumulation.h"
#include "server/engine/admission.h"
#include "server/engine/execution.h"
#include "server/engine/placement.h"
#include "server/engine/shared_tensors.h"
#include "server/engine/tensor_checks.h"

namespace lossd::server {
namespace {

using Clock = std::chrono::steady_clock;

// What the tasks of one request share. Each writes only its own call and outcome.
struct Running {
  Engine engine;
  std::optional<Ticket> ticket;
  std::vector<CheckedCall> calls;
  Cancellation cancellation;
  Computation::Done done;
  Computation::Arrival arrival;
  Clock::time_point received = Clock::now();
  Access::Grant grant;
  Gradients gradients;
  std::vector<Result<CallResult>> outcomes;
};

// A step or a write may have come since the argument was admitted.
Status Refresh(const Running& running, const CheckedCall& call, CheckedArgument& argument) {
  const Store& store = running.engine.store();
  const StoredPtr admitted = argument.resident;
  const Result<StoredPtr> now = store.Find(
      {admitted->info.name, admitted->info.incarnation, argument.pinned_version}, argument.name);
  if (!now.ok()) {
    // A call keeps a frozen resident that has been deleted, unless a restore has had its memory.
    const bool can_go_on = !argument.IsTrained() && now.error().reason() != reason::kStaleVersion &&
                           store.restores() == running.arrival.restores;
    return can_go_on ? Status(Ok{}) : now.error();
  }
  if ((*now)->info.version == admitted->info.version) return Ok{};
  if ((*now)->On(call.device) == nullptr && admitted->On(call.device) != nullptr) {
    return Violation{
        .reason = reason::kStaleVersion,
        .arguments = {argument.name},
        .message = absl::StrCat(Quote(argument.name), " has left ", call.device->name(),
                                " and changed, while the request was on its way."),
        .fix = "send the request again."};
  }
  argument.resident = *now;
  if (BufferPtr here = (*now)->On(call.device)) argument.buffer = std::move(here);
  return Ok{};
}

// With access to the residents.
Status Begin(Running& running) {
  Error error;
  for (CheckedCall& call : running.calls) {
    for (CheckedArgument& argument : call.arguments) {
      if (argument.resident == nullptr) continue;
      const Status fresh = Refresh(running, call, argument);
      if (!fresh.ok()) call.Report(fresh.error().violations, error);
    }
  }
  if (!error.violations.empty()) return error;
  if (!running.ticket) return Ok{};
  LOSSD_ASSIGN_OR_RETURN(running.gradients, running.engine.trainer().GradientsOf(*running.ticket));
  for (const CheckedCall& call : running.calls) AddEntries(call, running.gradients);
  return Ok{};
}

// One call of a request, from its first turn on its device to its outcome.
class CallTask {
 public:
  CallTask(Running& running, CheckedCall& call)
      : running_(running), call_(call), execution_(std::make_unique<Execution>(call)) {}

  TaskState operator()(const DeviceTurn& turn) {
    const Clock::time_point started = Clock::now();
    const Result<TaskState> state = Advance(turn);
    computing_ += Clock::now() - started;
    if (state.ok() && *state == TaskState::kPaused) return *state;
    if (!state.ok()) running_.outcomes[call_.index] = state.error();
    Report(state.ok() ? "OK" : state.error().reason());
    call_.load.reset();
    return TaskState::kDone;
  }

 private:
  Result<TaskState> Advance(const DeviceTurn& turn) {
    LOSSD_ASSIGN_OR_RETURN(Stream & stream, turn);
    const ActingFor acting(running_.arrival.claimant);
    LOSSD_ASSIGN_OR_RETURN(const TaskState state,
                           execution_->Advance(running_.cancellation, stream));
    if (state == TaskState::kPaused) return state;
    running_.outcomes[call_.index] = execution_->Results();
    LOSSD_RETURN_IF_ERROR(Accumulate(call_, running_.gradients, stream));
    return state;
  }

  void Report(const std::string& reason) const {
    const Seconds queued = Clock::now() - running_.received - computing_;
    running_.engine.job->times().Add(*call_.device, queued, computing_);
    if (running_.engine.observer == nullptr) return;
    running_.engine.observer->Observe({call_.bound.op->name, call_.device->name(), call_.pool->name,
                                       reason, running_.received - running_.arrival.time, queued,
                                       computing_});
  }

  Running& running_;
  CheckedCall& call_;
  std::unique_ptr<Execution> execution_;
  Seconds computing_{};
};

// Takes the calls, so that their memory is free by the time that the client hears back.
Result<std::vector<CallResult>> Conclude(Running& running) {
  const std::vector<CheckedCall> calls = std::move(running.calls);
  std::vector<Result<CallResult>> outcomes = std::move(running.outcomes);
  Gradients gradients = std::move(running.gradients);
  Error error;
  for (const CheckedCall& call : calls) {
    if (!outcomes[call.index].ok()) call.Report(outcomes[call.index].error().violations, error);
  }
  if (!error.violations.empty()) return error;

  std::vector<CallResult> results;
  std::vector<NewTensor> to_keep;
  for (const CheckedCall& call : calls) {
    results.push_back(*std::move(outcomes[call.index]));
    std::optional<DeviceTensor>& output = results.back().output;
    if (!call.keep || !output) continue;
    to_keep.push_back({*call.keep, output->dtype, output->shape, output->buffer});
    output.reset();
  }
  if (to_keep.empty() && !running.ticket) return results;
  LOSSD_RETURN_IF_ERROR(running.cancellation.Check());
  if (running.ticket) {
    LOSSD_RETURN_IF_ERROR(
        running.engine.trainer().SetGradients(*running.ticket, std::move(gradients)));
    return results;
  }
  LOSSD_ASSIGN_OR_RETURN(const std::vector<StoredPtr> kept,
                         running.engine.store().Insert(std::move(to_keep)));
  auto next = kept.begin();
  for (const CheckedCall& call : calls) {
    if (call.keep) results[call.index].kept = (*next++)->info;
  }
  return results;
}

void Finish(Running& running, Result<std::vector<CallResult>> results) {
  running.calls.clear();
  running.grant.reset();
  running.done(std::move(results));
}

// Whether its work, which is at most the product of two tensors' sizes, is a matter of
// microseconds. An empty tensor's other axes may still be looped over.
bool IsBrief(const CheckedCall& call) {
  constexpr int64_t kMostElements = 1024;
  const auto is_small = [](Shape shape) {
    std::erase(shape, 0);
    return ElementCount(shape) <= kMostElements;
  };
  return call.workspace_bytes <= 32 * kMostElements &&
         std::ranges::all_of(call.arguments, is_small, &Operand::shape) &&
         std::ranges::all_of(call.result_specs, is_small, &Program::ResultSpec::shape);
}

void Start(const std::shared_ptr<Running>& running, Result<Access::Grant> grant) {
  if (!grant.ok()) return Finish(*running, std::move(grant).error());
  running->grant = *std::move(grant);
  if (Status begun = Begin(*running); !begun.ok())
    return Finish(*running, std::move(begun).error());
  running->outcomes.assign(running->calls.size(), CallResult{});
  Phase phase;
  for (CheckedCall& call : running->calls) phase.Add(*call.device, CallTask(*running, call));
  if (running->calls.size() == 1 && IsBrief(running->calls[0])) phase.MarkBrief();
  std::move(phase).Run(running->cancellation, [running] { Finish(*running, Conclude(*running)); });
}

}  // namespace

Result<Computation> Computation::Prepare(const Engine& engine, const ComputeRequest& request) {
  const Arrival arrival = {Clock::now(), engine.store().restores(), engine.NewClaimant()};
  const ActingFor acting(arrival.claimant);
  if (request.calls.empty()) {
    return Violation{.reason = reason::kMissingArgument,
                     .arguments = {"calls"},
                     .message = "the request has no calls.",
                     .fix = "add a call."};
  }
  if (request.calls.size() > kMaxCalls) {
    return TooMany("calls", "entries", request.calls.size(), kMaxCalls, "send several requests.");
  }
  // Before the calls, so that a trainer whose group is gone is told that.
  if (request.ticket) LOSSD_RETURN_IF_ERROR(engine.trainer().GradientsOf(*request.ticket));
  Error error;
  const Result<const Pool*> pool = engine.pools.FindPool(request.pool);
  const Result<Device*> default_device =
      engine.pools.FindDevice(request.default_device, "default_device");
  if (!pool.ok()) error.violations.push_back(pool.error().violations[0]);
  if (!default_device.ok()) error.violations.push_back(default_device.error().violations[0]);
  std::vector<CheckedCall> calls;
  calls.reserve(request.calls.size());
  for (int index = 0; index < std::ssize(request.calls); ++index) {
    calls.push_back(CheckCall(engine, request, index, error));
  }
  if (!error.violations.empty()) return error;

  LOSSD_RETURN_IF_ERROR(PlaceCalls(engine.pools, *pool, *default_device, calls));
  LOSSD_RETURN_IF_ERROR(CheckQueues(calls, engine.max_queued_calls));
  PlaceResults(request.result_region, calls);
  LOSSD_RETURN_IF_ERROR(Admit(calls, request.max_result_bytes));
  return Computation(engine, std::move(calls), request.ticket, arrival);
}

std::vector<Upload> Computation::Uploads() const {
  std::vector<Upload> uploads;
  for (const CheckedCall& call : calls_) {
    for (const CheckedArgument& argument : call.arguments) {
      if (argument.tensor && argument.tensor->streamed) {
        uploads.push_back({argument.name, argument.buffer});
      }
    }
  }
  return uploads;
}

int64_t Computation::ResultBytes() const { return server::ResultBytes(calls_); }

void Computation::Run(Cancellation cancellation, Done done) && {
  std::vector<std::string> residents;
  for (const CheckedCall& call : calls_) {
    for (const CheckedArgument& argument : call.arguments) {
      if (argument.resident != nullptr) residents.push_back(argument.resident->info.name);
    }
  }
  const std::shared_ptr<Running> running(new Running{engine_, std::move(ticket_), std::move(calls_),
                                                     std::move(cancellation), std::move(done),
                                                     arrival_});
  engine_.store().access().Acquire(Access::Mode::kUse, std::move(residents), running->cancellation,
                                   std::bind_front(Start, running));
}

}  // namespace lossd::server
