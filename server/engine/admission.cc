#include "server/engine/admission.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/engine/accumulation.h"
#include "server/engine/shared_tensors.h"

namespace lossd::server {
namespace {

// One buffer that a call lacks.
struct Need {
  AdmittedCall* call;
  std::string name;  // Empty for a workspace.
  int64_t bytes;
  BufferPtr* buffer;
  std::shared_ptr<void> in_place;  // The client's memory, which is reserved like the device's own.
};

using Needs = std::map<Device*, std::vector<Need>>;

// With the kernels' scratch.
int64_t WorkspaceBytes(const PlacedCall& call, int site) {
  return call.plan.workspace_bytes[site] +
         std::min(ScratchBytes(call.plan.schedule, site, *call.sites[site]),
                  call.plan.scratch_limit);
}

void AddNeeds(AdmittedCall& call, Needs& needs) {
  call.inputs.resize(call.arguments.size());
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const CheckedArgument& argument = call.arguments[i];
    call.inputs[i] = argument.resident != nullptr ? InputOf(call, argument) : TensorMemory();
    if (!call.inputs[i].buffers.empty()) continue;
    needs[&call.home()].push_back({&call, argument.name, argument.bytes(),
                                   &call.inputs[i].buffers.emplace_back(),
                                   InPlace(call, argument)});
  }
  call.results.resize(call.plan.results.size());
  for (size_t i = 0; i < call.results.size(); ++i) {
    const ResultSpec& spec = call.plan.results[i];
    needs[call.sites[spec.site]].push_back(
        {&call, spec.name, spec.bytes(), &call.results[i], InPlace(call, i)});
  }
  call.workspaces.resize(call.sites.size());
  for (int site = 0; site < std::ssize(call.sites); ++site)
    needs[call.sites[site]].push_back(
        {&call, "", WorkspaceBytes(call, site), &call.workspaces[site]});
}

int64_t TotalOf(const std::vector<Need>& needs) {
  int64_t total = 0;
  for (const Need& need : needs) total = std::min(kTooLarge, total + need.bytes);
  return total;
}

int64_t RoomOn(const Device& device) {
  const MemoryBudget::Usage usage = device.memory().usage();
  return usage.limit - usage.resident;
}

// A GPU needs far more rows at a time than a CPU to be kept busy. A CPU gets as much as its part of
// the weight takes, so that a chunk's rows need not fall as the classes grow.
void GrowWorkspace(AdmittedCall& call) {
  if (!call.has_default_workspace) return;
  int64_t weight_bytes = 0;
  for (const CheckedArgument& argument : call.arguments) {
    const ArgumentSpec* const spec = FindNamed(*call.bound.form, argument.name);
    if (spec != nullptr && spec->shardable)
      weight_bytes += argument.bytes() / std::ssize(call.sites);
  }
  int64_t limit = int64_t{8} << 30;
  for (const Device* site : call.sites)
    limit = std::min({limit, RoomOn(*site) / 4, site->UsesHostMemory() ? weight_bytes : limit});
  if (limit > call.workspace_limit()) call.ResizeWorkspace(limit);
}

// By half, or by less if the call cannot do with half.
bool ShrinkWorkspace(AdmittedCall& call) {
  const int64_t limit = call.workspace_limit();
  for (int64_t cut = limit / 2; cut > limit / 512; cut /= 2) {
    if (call.ResizeWorkspace(limit - cut)) return true;
  }
  return false;
}

// A workspace that nobody has chosen shrinks until the request fits beside the residents.
Needs FitNeeds(std::vector<AdmittedCall>& calls) {
  while (true) {
    Needs needs;
    for (AdmittedCall& call : calls) AddNeeds(call, needs);
    bool shrank = false;
    for (AdmittedCall& call : calls) {
      const auto lacks_room = [&](Device* site) { return TotalOf(needs[site]) > RoomOn(*site); };
      if (!call.has_default_workspace || std::ranges::none_of(call.sites, lacks_room)) continue;
      call.has_default_workspace = ShrinkWorkspace(call);
      shrank |= call.has_default_workspace;
    }
    if (!shrank) return needs;
  }
}

Status CheckResultBytes(const std::vector<AdmittedCall>& calls, int64_t limit) {
  const int64_t total = ResultBytes(calls);
  if (total <= limit) return Ok{};
  return Violation{
      .reason = reason::kLimitExceeded,
      .arguments = {"max_result_bytes"},
      .message = absl::StrCat("the results come to ", FormatBytes(total), ", but this ",
                              "response may hold ", FormatBytes(limit), "."),
      .expected = absl::StrCat("at most ", limit, " bytes"),
      .actual = absl::StrCat(total, " bytes"),
      .fix =
          "ask for less at once; or, in lossd's own protocol, use ComputeStream or keep the "
          "output."};
}

Violation QueueIsFull(const Device& device, int limit) {
  return {
      .reason = reason::kOverloaded,
      .message = absl::StrCat(device.name(), " has the most calls open that it may: ", limit, "."),
      .fix = "try again shortly, or raise the server's --max_queued_calls."};
}

// Blames the largest of a device's tensors, or of the parts of a workspace that have a cause.
Error Refusal(Error refused, const std::vector<Need>& needs) {
  const auto weight = [](const Need& need) {
    return need.name.empty() ? need.call->plan.workspace_cause.bytes : need.bytes;
  };
  const Need& largest =
      *std::max_element(needs.begin(), needs.end(),
                        [&](const Need& a, const Need& b) { return weight(a) < weight(b); });
  Violation& violation = refused.violations[0];
  if (violation.reason != reason::kDeviceFailed) {
    const CallPlan::WorkspaceCause& cause = largest.call->plan.workspace_cause;
    violation.arguments = {largest.name.empty() ? cause.argument : largest.name};
    if (largest.name.empty()) violation.fix = absl::StrCat(cause.fix, "; or ", violation.fix);
  }
  const std::vector<std::string>& trained = largest.call->bound.accumulated;
  if (std::ranges::find(trained, largest.name) != trained.end())
    refused = ForGradient(std::move(refused), *largest.call, largest.name);
  Error error;
  largest.call->Report(std::move(refused.violations), error);
  return error;
}

}  // namespace

int64_t ResultBytes(const std::vector<AdmittedCall>& calls) {
  int64_t total = 0;
  for (const AdmittedCall& call : calls) {
    for (size_t i = 0; i < call.plan.results.size(); ++i) {
      if (call.Sends(call.plan.results[i]) && !call.shared_results[i])
        total = std::min(kTooLarge, total + call.plan.results[i].bytes());
    }
  }
  return total;
}

Status CheckQueues(const std::vector<PlacedCall>& calls, int limit) {
  std::map<const Device*, int> own;
  for (const PlacedCall& call : calls) {
    for (const Device* site : call.sites) ++own[site];
  }
  for (const auto& [device, count] : own) {
    if (device->active_calls() - count < limit) continue;
    return QueueIsFull(*device, limit);
  }
  return Ok{};
}

Result<std::shared_ptr<void>> JoinQueue(Device& device, int limit) {
  if (device.active_calls() >= limit) return QueueIsFull(device, limit);
  return device.CountCall();
}

TensorMemory InputOf(const PlacedCall& call, const CheckedArgument& argument) {
  if (argument.IsCut()) return argument.resident->values;
  BufferPtr here = argument.resident->values.On(&call.home());
  return here == nullptr ? TensorMemory() : TensorMemory{{std::move(here)}};
}

Result<std::vector<AdmittedCall>> Admit(std::vector<PlacedCall> placed,
                                        const ComputeRequest& request) {
  std::vector<AdmittedCall> calls;
  calls.reserve(placed.size());
  for (PlacedCall& call : placed) GrowWorkspace(calls.emplace_back(AdmittedCall{std::move(call)}));
  PlaceResults(request.result_region, calls);
  LOSSD_RETURN_IF_ERROR(CheckResultBytes(calls, request.max_result_bytes));
  const Needs needs_by_device = FitNeeds(calls);

  // A device's share is reserved in one piece. Else a request that can never fit would be told to
  // wait for memory that it holds itself.
  std::map<Device*, Reservation> reservations;
  for (const auto& [device, needs] : needs_by_device) {
    Result<Reservation> reservation = device->memory().Reserve(TotalOf(needs));
    if (!reservation.ok()) return Refusal(std::move(reservation).error(), needs);
    reservations[device] = *std::move(reservation);
  }
  for (const auto& [device, needs] : needs_by_device) {
    for (const Need& need : needs) {
      Result<BufferPtr> buffer =
          device->Allocate(reservations[device].Split(need.bytes), need.in_place);
      if (!buffer.ok()) return Refusal(std::move(buffer).error(), needs);
      *need.buffer = *std::move(buffer);
    }
  }
  for (const AdmittedCall& call : calls) {
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      const std::optional<InlineTensor>& tensor = call.arguments[i].tensor;
      if (tensor && tensor->shared == nullptr)
        LOSSD_RETURN_IF_ERROR(call.inputs[i].Upload(tensor->bytes, 0));
    }
  }
  return calls;
}

}  // namespace lossd::server
