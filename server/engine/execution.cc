#include "server/engine/execution.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "kernels/math/elements.h"
#include "kernels/math/lane.h"
#include "server/engine/accumulation.h"
#include "server/engine/shared_tensors.h"

namespace lossd::server {
namespace {

// One element, in memory of its own that kernels::Load may read as any type.
struct Element {
  alignas(uint64_t) std::byte bytes[sizeof(uint64_t)] = {};
};

// Zero if the device fails just then; the call fails either way.
Element ReadElement(DType dtype, const TensorMemory& memory, int64_t index) {
  const int size = ElementSize(dtype);
  const Result<SharedBytes> read = memory.Download(index * size, size);
  Element element;
  if (read.ok()) std::ranges::copy(read->bytes, element.bytes);
  return element;
}

std::string FormatElement(DType dtype, const Element& element) {
  if (IsFloat(dtype))
    return absl::StrCat(kernels::Load(kernels::FloatsIn{element.bytes, dtype}, 0));
  if (dtype == DType::kUint64) return absl::StrCat(__builtin_bit_cast(uint64_t, element));
  return absl::StrCat(kernels::Load(kernels::IndicesIn{element.bytes, dtype}, 0));
}

Violation ExplainCheck(const AdmittedCall& call, const CallPlan::Check& check,
                       const Executor::Words& words) {
  const int64_t index = words[check.slot].value_or(0);
  const CheckedArgument& argument = *FindNamed(call.arguments, check.argument);
  const TensorMemory& memory = call.inputs[&argument - call.arguments.data()];
  std::vector<int64_t> position = PositionOf(index, argument.shape);
  const BadElement bad = {
      .index = index,
      .where = Quote(argument.name) + (position.empty() ? "" : FormatShape(position)),
      .value = FormatElement(argument.dtype, ReadElement(argument.dtype, memory, index)),
      .integer_at =
          [&](int64_t i) {
            const Element element = ReadElement(argument.dtype, memory, i);
            return kernels::Load(kernels::IndicesIn{element.bytes, argument.dtype}, 0);
          },
      .word = [&](size_t slot) { return words[slot].value_or(0); },
  };
  Violation violation = check.explain(bad);
  violation.arguments = {argument.name};
  violation.actual = bad.value;
  violation.position = std::move(position);
  return violation;
}

// Of the checks that have been read.
Status CheckValues(const AdmittedCall& call, const Executor::Words& words) {
  Violations violations;
  for (const CallPlan::Check& check : call.plan.checks) {
    const int64_t first_bad = words[check.slot].value_or(kernels::kNoneBad);
    if (first_bad != kernels::kNoneBad) violations.push_back(ExplainCheck(call, check, words));
  }
  if (!violations.empty()) return Error{std::move(violations)};
  return Ok{};
}

std::vector<Executor::Site> SitesOf(const AdmittedCall& call) {
  std::vector<Executor::Site> sites;
  for (size_t site = 0; site < call.sites.size(); ++site) {
    const BufferPtr& workspace = call.workspaces[site];
    sites.push_back({{workspace},
                     Scratch(workspace->address(), workspace->size())
                         .subspan(call.plan.workspace_bytes[site])});
  }
  for (size_t i = 0; i < call.results.size(); ++i) {
    const ResultSpec& spec = call.plan.results[i];
    if (call.Sends(spec) && !call.shared_results[i])
      sites[spec.site].downloads.push_back(call.results[i]);
  }
  if (sites.size() == 1) return sites;
  std::vector<BufferPtr>& at_home = sites[call.bound.home].buffers;
  for (const TensorMemory& input : call.inputs) {
    at_home.push_back(input.On(&call.home()));
    for (size_t site = 0; site < sites.size() && input.layout().IsCut(); ++site)
      sites[site].buffers.push_back(input.buffers[site]);
  }
  for (size_t i = 0; i < call.results.size(); ++i)
    sites[call.plan.results[i].site].buffers.push_back(call.results[i]);
  return sites;
}

// To one of eight sizes for each power of two, so that a device can reuse what it has freed.
int64_t RoundedUp(int64_t rows) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows / 8 + 1)));
  return kernels::CeilDiv(rows, step) * step;
}

}  // namespace

Execution::Execution(AdmittedCall& call, Cancellation cancellation, Claimant claimant,
                     std::function<void()> when_over)
    : call_(call),
      cancellation_(std::move(cancellation)),
      claimant_(claimant),
      when_over_(std::move(when_over)),
      sites_(call.sites.size()) {
  CallPlan plan = Emit();
  awaited_count_ = plan.awaited_count;
  executor_.emplace(std::move(plan.schedule), SitesOf(call), plan.words);
}

CallPlan Execution::Emit() const {
  CallPlan::Memory memory = {.words = executor_ ? executor_->words()
                                                : Executor::Words(call_.plan.words)};
  for (size_t i = 0; i < call_.inputs.size(); ++i) {
    std::vector<const std::byte*>& shards = memory.arguments[call_.arguments[i].name];
    for (const BufferPtr& buffer : call_.inputs[i].buffers) shards.push_back(buffer->address());
  }
  for (const BufferPtr& result : call_.results) memory.results.push_back(result->address());
  for (const BufferPtr& workspace : call_.workspaces)
    memory.workspaces.push_back(workspace->address());
  return CallPlan::Of(call_.bound, &memory);
}

void Execution::AddTasks(Phase& phase) {
  const bool shares_results =
      std::ranges::any_of(call_.shared_results, &std::optional<SharedResult>::has_value);
  const bool has_copies = !has_begun_ || (executor_->IsLastStage() && shares_results);
  for (int site = 0; site < std::ssize(sites_); ++site) {
    if (executor_->HasWork(site) || (site == call_.bound.home && has_copies))
      phase.Add(*call_.sites[site], std::bind_front(&Execution::TakeTurn, this, site));
  }
}

void Execution::AfterPhase() {
  if (IsOver()) return;
  for (const SiteState& site : sites_) {
    if (status_.ok()) status_ = site.status;
  }
  if (!IsOver()) status_ = EndStage();
  if (!IsOver()) return;
  executor_->Release();
  when_over_();
}

TaskState Execution::TakeTurn(int site, const DeviceTurn& turn) {
  const auto started = std::chrono::steady_clock::now();
  const Result<TaskState> state = turn.ok() ? Advance(site, *turn) : turn.error();
  sites_[site].computing += std::chrono::steady_clock::now() - started;
  if (state.ok() && *state == TaskState::kPaused) return *state;
  if (!state.ok()) sites_[site].status = state.error();
  if (sites_.size() == 1) AfterPhase();  // It need not wait for the phase's other calls.
  return TaskState::kDone;
}

Result<TaskState> Execution::Advance(int site, Stream& stream) {
  if (site == call_.bound.home && !std::exchange(has_begun_, true))
    LOSSD_RETURN_IF_ERROR(CopyArguments());
  while (true) {
    LOSSD_ASSIGN_OR_RETURN(const TaskState state,
                           executor_->Advance(site, *call_.sites[site], cancellation_, stream));
    if (state == TaskState::kPaused) return state;
    if (executor_->IsLastStage()) break;
    if (sites_.size() > 1) return state;
    LOSSD_RETURN_IF_ERROR(EndStage());
  }
  LOSSD_RETURN_IF_ERROR(CopySharedResults(call_));
  return TaskState::kDone;
}

Status Execution::CopyArguments() const {
  for (size_t i = 0; i < call_.inputs.size(); ++i) {
    const StoredPtr& resident = call_.arguments[i].resident;
    if (resident != nullptr && resident->values.On(&call_.home()) == nullptr)
      LOSSD_RETURN_IF_ERROR(resident->values.CopyTo(*call_.inputs[i].buffers[0], 0));
  }
  return CopySharedArguments(call_);
}

Status Execution::EndStage() {
  LOSSD_RETURN_IF_ERROR(CheckValues(call_, executor_->words()));
  if (awaited_count_ && executor_->words()[*awaited_count_]) {
    LOSSD_RETURN_IF_ERROR(AllocateLateResults(Emit()));
    CallPlan plan = Emit();
    awaited_count_ = plan.awaited_count;
    executor_->Reload(std::move(plan.schedule));
  }
  executor_->NextStage();
  return Ok{};
}

Status Execution::AllocateLateResults(const CallPlan& plan) {
  const ActingFor acting(claimant_);
  for (size_t i = 0; i < plan.results.size(); ++i) {
    const ResultSpec& spec = plan.results[i];
    if (spec.bytes() <= call_.results[i]->size()) continue;
    Result<BufferPtr> values = call_.sites[spec.site]->ReserveAndAllocate(
        ByteCount(spec.dtype, {{RoundedUp(spec.shape[0]), spec.shape[1]}}));
    if (!values.ok()) return ForGradient(std::move(values).error(), call_, spec.name);
    call_.results[i] = *std::move(values);
  }
  return Ok{};
}

CallResult Execution::Results() const {
  using Role = ResultSpec::Role;
  CallResult result = {.device = call_.home().name()};
  std::map<std::string, DeviceTensor> gradients;
  for (size_t i = 0; i < call_.results.size(); ++i) {
    const ResultSpec& spec = call_.plan.results[i];
    if (!call_.Returns(spec)) continue;
    DeviceTensor tensor = {spec.name, spec.dtype, spec.shape, {{call_.results[i]}, spec.is_shard}};
    if (const auto& shared = call_.shared_results[i]) tensor.shared_offset = shared->offset;
    if (spec.role == Role::kOutput) {
      result.output = std::move(tensor);
    } else if (spec.role == Role::kExtra) {
      result.extras.push_back(std::move(tensor));
    } else if (const auto [whole, is_first] = gradients.emplace(spec.name, tensor); !is_first) {
      whole->second.shape[0] += spec.shape[0];
      whole->second.memory.buffers.push_back(call_.results[i]);
    }
  }
  for (const std::string& name : call_.bound.wrt) {
    if (!call_.bound.Accumulates(name)) result.gradients.push_back(std::move(gradients.at(name)));
  }
  for (const CheckedArgument& argument : call_.arguments) {
    const bool misplaced = !argument.devices.empty() && !argument.IsOn(&call_.home());
    const bool absent = argument.resident && argument.resident->values.On(&call_.home()) == nullptr;
    if (misplaced || absent) result.copied.push_back(argument.name);
    if (argument.resident) result.versions[argument.name] = argument.resident->info.version;
  }
  return result;
}

}  // namespace lossd::server
