#include "server/engine/computation.h"

#include <functional>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/engine/accumulation.h"
#include "server/engine/admission.h"
#include "server/engine/execution.h"
#include "server/engine/placement.h"
#include "server/engine/tensor_checks.h"

namespace lossd::server {
namespace {

using Clock = std::chrono::steady_clock;

// Whether its work, which is at most the product of two tensors' sizes, is a matter of
// microseconds. An empty tensor's other axes may still be looped over.
bool IsBrief(const PlacedCall& call) {
  constexpr int64_t kMostElements = 1024;
  const auto is_small = [](Shape shape) {
    std::erase(shape, 0);
    return ElementCount(shape) <= kMostElements;
  };
  return call.sites.size() == 1 && call.plan.workspace_bytes[0] <= 32 * kMostElements &&
         std::ranges::all_of(call.arguments, is_small, &Operand::shape) &&
         std::ranges::all_of(call.plan.results, is_small, &ResultSpec::shape);
}

// A device's failure says more once it names what a sharded argument has lost.
Error WithLosses(const CheckedCall& call, const Error& error) {
  if (error.reason() != reason::kDeviceFailed) return error;
  for (const CheckedArgument& argument : call.arguments) {
    const Status whole = argument.IsCut() ? argument.resident->CheckWhole(argument.name) : Ok{};
    if (!whole.ok()) return whole.error();
  }
  return error;
}

// A request, from its turn at its residents to its answer. One phase follows another, so only their
// tasks run at once.
class Running : public std::enable_shared_from_this<Running> {
 public:
  Running(Engine engine, std::optional<Ticket> ticket, std::vector<AdmittedCall> calls,
          Computation::Arrival arrival, Cancellation cancellation, Computation::Done done)
      : engine_(std::move(engine)),
        ticket_(std::move(ticket)),
        calls_(std::move(calls)),
        arrival_(arrival),
        cancellation_(std::move(cancellation)),
        done_(std::move(done)) {}

  void Start(Result<Access::Grant> grant) {
    if (!grant.ok()) return Finish(std::move(grant).error());
    grant_ = *std::move(grant);
    if (Status begun = Begin(); !begun.ok()) return Finish(std::move(begun).error());
    for (AdmittedCall& call : calls_)
      executions_.emplace_back(call, cancellation_, arrival_.claimant,
                               [this, &call] { Record(call); });
    RunPhase();
  }

 private:
  // A step or a write may have come since the argument was admitted.
  Status Refresh(AdmittedCall& call, size_t index) const {
    const Store& store = engine_.store();
    CheckedArgument& argument = call.arguments[index];
    const StoredPtr admitted = argument.resident;
    const Result<StoredPtr> now = store.Find(
        {admitted->info.name, admitted->info.incarnation, argument.pinned_version}, argument.name);
    if (!now.ok()) {
      // A call keeps a frozen resident that has been deleted, unless a restore has had its memory.
      const bool can_go_on =
          !argument.IsTrained() && now.error().reason() != reason::kStaleVersion &&
          store.restores() == arrival_.restores && admitted->CheckWhole(argument.name).ok();
      return can_go_on ? Status(Ok{}) : now.error();
    }
    if ((*now)->info.version == admitted->info.version) return Ok{};
    const Layout layout = (*now)->values.layout();
    const bool is_cut_anew =
        (argument.IsCut() || layout.IsCut()) && layout != admitted->values.layout();
    const bool has_left =
        (*now)->values.On(&call.home()) == nullptr && admitted->values.On(&call.home()) != nullptr;
    const bool is_cast = (*now)->info.dtype != admitted->info.dtype;
    if (is_cut_anew || has_left || is_cast) return MovedMeanwhile(argument.name);
    argument.resident = *now;
    if (TensorMemory input = InputOf(call, argument); !input.buffers.empty())
      call.inputs[index] = std::move(input);
    return Ok{};
  }

  Status Begin() {
    Error error;
    for (AdmittedCall& call : calls_) {
      for (size_t i = 0; i < call.arguments.size(); ++i) {
        const Status fresh = call.arguments[i].resident == nullptr ? Ok{} : Refresh(call, i);
        if (!fresh.ok()) call.Report(fresh.error().violations, error);
      }
    }
    if (!error.violations.empty()) return error;
    if (!ticket_) return Ok{};
    std::vector<std::string> trained;
    for (const AdmittedCall& call : calls_) {
      for (const std::string& name : call.bound.accumulated)
        trained.push_back(FindNamed(call.arguments, name)->resident->info.incarnation);
    }
    LOSSD_ASSIGN_OR_RETURN(Gradients earlier, engine_.trainer().GradientsOf(*ticket_, trained));
    accumulation_.emplace(std::move(earlier), engine_.trainer().HasSeveralRanks(ticket_->group),
                          arrival_.claimant);
    return Ok{};
  }

  void Run(Phase phase, void (Running::*next)()) {
    if (calls_.size() == 1 && IsBrief(calls_[0])) phase.MarkBrief();
    std::move(phase).Run(cancellation_, std::bind_front(next, shared_from_this()));
  }

  void RunPhase() {
    Phase phase;
    for (Execution& execution : executions_) {
      if (!execution.IsOver()) execution.AddTasks(phase);
    }
    Run(std::move(phase), &Running::AfterPhase);
  }

  void AfterPhase() {
    for (Execution& execution : executions_) execution.AfterPhase();
    if (!std::ranges::all_of(executions_, &Execution::IsOver)) return RunPhase();
    Error error;
    for (const AdmittedCall& call : calls_) {
      const Status& status = executions_[call.index].status();
      if (!status.ok()) call.Report(WithLosses(call, status.error()).violations, error);
    }
    if (!error.violations.empty()) return Finish(std::move(error));
    for (const Execution& execution : executions_) results_.push_back(execution.Results());
    accumulation_ ? Accumulate() : Finish(Keep());
  }

  void Record(AdmittedCall& call) const {
    const Execution& execution = executions_[call.index];
    const Seconds taken = Clock::now() - received_;
    Seconds longest{};
    for (int site = 0; site < std::ssize(call.sites); ++site)
      longest = std::max(longest, execution.computing(site));
    for (int site = 0; site < std::ssize(call.sites); ++site)
      engine_.job->times().Add(*call.sites[site], taken - longest, execution.computing(site));
    if (engine_.observer != nullptr) {
      const Status& status = execution.status();
      engine_.observer->Observe({call.bound.op->name, call.home().name(), call.pool->name,
                                 status.ok() ? "OK" : status.error().reason(),
                                 received_ - arrival_.time, taken - longest, longest});
    }
    call.loads.clear();
  }

  void Accumulate() {
    Phase phase;
    for (AdmittedCall& call : calls_) {
      const Status added = accumulation_->Add(call, executions_[call.index], phase);
      if (added.ok()) continue;
      phase = {};
      return Finish(added.error());
    }
    Run(std::move(phase), &Running::AfterAccumulating);
  }

  void AfterAccumulating() { Finish(SetGradients()); }

  Status SetGradients() {
    LOSSD_ASSIGN_OR_RETURN(Gradients gradients, std::move(*accumulation_).Take());
    LOSSD_RETURN_IF_ERROR(cancellation_.Check());
    return engine_.trainer().SetGradients(*ticket_, std::move(gradients));
  }

  Status Keep() {
    std::vector<NewTensor> to_keep;
    for (const AdmittedCall& call : calls_) {
      std::optional<DeviceTensor>& output = results_[call.index].output;
      if (!call.keep || !output) continue;
      to_keep.push_back({*call.keep, output->dtype, output->shape, output->memory});
      output.reset();
    }
    if (to_keep.empty()) return Ok{};
    LOSSD_RETURN_IF_ERROR(cancellation_.Check());
    LOSSD_ASSIGN_OR_RETURN(const std::vector<StoredPtr> kept,
                           engine_.store().Insert(std::move(to_keep)));
    auto next = kept.begin();
    for (const AdmittedCall& call : calls_) {
      if (call.keep) results_[call.index].kept = (*next++)->info;
    }
    return Ok{};
  }

  // The memory is free by the time that the client hears back.
  void Finish(const Status& status) {
    accumulation_.reset();
    executions_.clear();
    calls_.clear();
    if (!status.ok()) results_.clear();
    grant_.reset();
    status.ok() ? done_(std::move(results_)) : done_(status.error());
  }

  const Engine engine_;
  const std::optional<Ticket> ticket_;
  std::vector<AdmittedCall> calls_;
  const Computation::Arrival arrival_;
  const Cancellation cancellation_;
  Computation::Done done_;
  const Clock::time_point received_ = Clock::now();
  Access::Grant grant_;
  std::deque<Execution> executions_;
  std::optional<Accumulation> accumulation_;
  std::vector<CallResult> results_;
};

struct CheckedRequest {
  const Pool* pool;
  Device* default_device;
  std::vector<CheckedCall> calls;
};

Result<CheckedRequest> CheckRequest(const Engine& engine, const ComputeRequest& request) {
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
  if (request.ticket) LOSSD_RETURN_IF_ERROR(engine.trainer().GradientsOf(*request.ticket, {}));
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
  return CheckedRequest{*pool, *default_device, std::move(calls)};
}

}  // namespace

Result<int64_t> Computation::Preview(const Engine& engine, const ComputeRequest& request) {
  LOSSD_ASSIGN_OR_RETURN(const CheckedRequest checked, CheckRequest(engine, request));
  return RegionBytes(checked.calls);
}

Result<Computation> Computation::Prepare(const Engine& engine, const ComputeRequest& request) {
  const Arrival arrival = {Clock::now(), engine.store().restores(), engine.NewClaimant()};
  const ActingFor acting(arrival.claimant);
  LOSSD_ASSIGN_OR_RETURN(CheckedRequest checked, CheckRequest(engine, request));
  LOSSD_ASSIGN_OR_RETURN(
      std::vector<PlacedCall> placed,
      PlaceCalls(engine.pools, checked.pool, checked.default_device, std::move(checked.calls)));
  LOSSD_RETURN_IF_ERROR(CheckQueues(placed, engine.max_queued_calls));
  LOSSD_ASSIGN_OR_RETURN(std::vector<AdmittedCall> admitted, Admit(std::move(placed), request));
  return Computation(engine, std::move(admitted), request.ticket, arrival);
}

std::vector<Upload> Computation::Uploads() const {
  std::vector<Upload> uploads;
  for (const AdmittedCall& call : calls_) {
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      const CheckedArgument& argument = call.arguments[i];
      if (argument.tensor && argument.tensor->streamed)
        uploads.push_back({argument.name, call.inputs[i]});
    }
  }
  return uploads;
}

int64_t Computation::ResultBytes() const { return server::ResultBytes(calls_); }

void Computation::Run(const Cancellation& cancellation, Done done) && {
  std::vector<std::string> residents;
  for (const CheckedCall& call : calls_) {
    for (const CheckedArgument& argument : call.arguments) {
      if (argument.resident != nullptr) residents.push_back(argument.resident->info.name);
    }
  }
  const auto running = std::make_shared<Running>(engine_, std::move(ticket_), std::move(calls_),
                                                 arrival_, cancellation, std::move(done));
  engine_.store().access().Acquire(Access::Mode::kUse, std::move(residents), cancellation,
                                   std::bind_front(&Running::Start, running));
}

}  // namespace lossd::server
