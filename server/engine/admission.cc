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
  CheckedCall* call;
  std::string name;
  int64_t bytes;
  BufferPtr* buffer;
  std::shared_ptr<void> in_place;  // The client's memory, which is reserved like the device's own.
};

// With the kernels' scratch.
int64_t WorkspaceBytes(const CheckedCall& call) {
  int64_t most = 0;
  for (const Program::Stage& stage : call.sizing_stages) {
    for (const Program::Loop& loop : stage.loops) {
      for (const int64_t turn : {int64_t{0}, loop.turns - 1}) {
        for (const Kernel& kernel : loop.kernels(turn))
          most = std::max(most, call.device->ScratchBytes(kernel));
      }
    }
  }
  return call.workspace_bytes + std::min(most, call.scratch_limit);
}

void AddNeeds(CheckedCall& call, std::vector<Need>& needs) {
  for (CheckedArgument& argument : call.arguments) {
    if (argument.resident != nullptr) argument.buffer = argument.resident->On(call.device);
    if (argument.buffer == nullptr) {
      needs.push_back(
          {&call, argument.name, argument.bytes(), &argument.buffer, InPlace(call, argument)});
    }
  }
  call.results.resize(call.result_specs.size());
  for (size_t i = 0; i < call.results.size(); ++i) {
    needs.push_back({&call, call.result_specs[i].name, call.result_specs[i].bytes(),
                     &call.results[i], InPlace(call, i)});
  }
  needs.push_back({&call, "", WorkspaceBytes(call), &call.workspace});
}

int64_t TotalOf(const std::vector<Need>& needs) {
  int64_t total = 0;
  for (const Need& need : needs) total = std::min(kTooLarge, total + need.bytes);
  return total;
}

// A workspace that nobody has chosen shrinks until the request fits beside the residents.
void FitWorkspaces(const Device& device, std::vector<Need>& needs) {
  const MemoryBudget::Usage usage = device.memory().usage();
  for (bool shrank = true; shrank && TotalOf(needs) > usage.limit - usage.resident;) {
    shrank = false;
    for (Need& need : needs) {
      if (need.buffer != &need.call->workspace || !need.call->ShrinkWorkspace()) continue;
      need.bytes = WorkspaceBytes(*need.call);
      shrank = true;
    }
  }
}

Status CheckResultBytes(const std::vector<CheckedCall>& calls, int64_t limit) {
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
    return need.name.empty() ? need.call->workspace_cause.bytes : need.bytes;
  };
  const Need& largest =
      *std::max_element(needs.begin(), needs.end(),
                        [&](const Need& a, const Need& b) { return weight(a) < weight(b); });
  Violation& violation = refused.violations[0];
  if (violation.reason != reason::kDeviceFailed) {
    const Program::WorkspaceCause& cause = largest.call->workspace_cause;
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

int64_t ResultBytes(const std::vector<CheckedCall>& calls) {
  int64_t total = 0;
  for (const CheckedCall& call : calls) {
    for (size_t i = 0; i < call.result_specs.size(); ++i) {
      if (call.Sends(call.result_specs[i]) && !call.shared_results[i])
        total = std::min(kTooLarge, total + call.result_specs[i].bytes());
    }
  }
  return total;
}

Status CheckQueues(const std::vector<CheckedCall>& calls, int limit) {
  std::map<const Device*, int> own;
  for (const CheckedCall& call : calls) ++own[call.device];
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

Status Admit(std::vector<CheckedCall>& calls, int64_t max_result_bytes) {
  LOSSD_RETURN_IF_ERROR(CheckResultBytes(calls, max_result_bytes));
  std::map<Device*, std::vector<Need>> needs_by_device;
  for (CheckedCall& call : calls) AddNeeds(call, needs_by_device[call.device]);

  // A device's share is reserved in one piece. Else a request that can never fit would be told to
  // wait for memory that it holds itself.
  std::map<Device*, Reservation> reservations;
  for (auto& [device, needs] : needs_by_device) {
    FitWorkspaces(*device, needs);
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
  for (const CheckedCall& call : calls) {
    for (const CheckedArgument& argument : call.arguments) {
      if (!argument.tensor || argument.tensor->shared != nullptr) continue;
      LOSSD_RETURN_IF_ERROR(call.device->Upload(argument.tensor->bytes, *argument.buffer, 0));
    }
  }
  return Ok{};
}

}  // namespace lossd::server
