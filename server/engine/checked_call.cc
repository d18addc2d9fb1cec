#include "server/engine/checked_call.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/engine/accumulation.h"
#include "server/engine/sharding.h"
#include "server/engine/tensor_checks.h"
#include "server/framework/binding.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

constexpr size_t kOriginBytes = 120;

template <class T>
bool Collect(const Result<T>& result, Violations& violations) {
  if (result.ok()) return true;
  const Violations& found = result.error().violations;
  violations.insert(violations.end(), found.begin(), found.end());
  return false;
}

Status CheckListLengths(const Call& call, const Op& op) {
  const size_t most = kMaxListLength + (NumberedPrefix(op).empty() ? 0 : kMostNumbered);
  const auto check = [=](const char* list, size_t length) -> Status {
    if (length <= most) return Ok{};
    return TooMany(list, "entries", length, most, "pass only what the op takes.");
  };
  LOSSD_RETURN_IF_ERROR(check("arguments", call.arguments.size()));
  LOSSD_RETURN_IF_ERROR(check("options", call.options.size()));
  LOSSD_RETURN_IF_ERROR(check("accumulate", call.accumulate.size()));
  return check("wrt", call.wrt.size());
}

// Finds the argument's type and shape.
Status Resolve(const Store& store, const Argument& argument, CheckedArgument& checked) {
  if (const auto* tensor = std::get_if<InlineTensor>(&argument.source)) {
    checked.dtype = tensor->dtype;
    if (tensor->shape.size() <= kMaxRank) checked.shape = tensor->shape;
    LOSSD_RETURN_IF_ERROR(CheckInline(checked.name, *tensor));
    checked.tensor = *tensor;
    return Ok{};
  }
  const auto* ref = std::get_if<ResidentRef>(&argument.source);
  if (ref == nullptr) {
    return Violation{.reason = reason::kMalformedTensor,
                     .arguments = {checked.name},
                     .message = Quote(checked.name) + " has neither a tensor nor a resident.",
                     .fix = "set one of them, or leave the argument out."};
  }
  if (checked.origin.empty()) checked.origin = "resident " + Quote(ref->name);
  LOSSD_ASSIGN_OR_RETURN(checked.resident, store.Find(*ref, checked.name));
  const Resident& info = checked.resident->info;
  checked.pinned_version = ref->version;
  checked.dtype = info.dtype;
  checked.shape = info.shape;
  if (argument.origin.empty() && !info.origin.empty()) {
    checked.origin = Clip(info.origin, kOriginBytes);
  }
  const Layout layout = checked.resident->values.layout();
  checked.devices = layout.devices;
  if (layout.IsCut()) checked.shards = layout.Ranges(RowsOf(info.shape).count);
  return Ok{};
}

// Places the argument on the device that it carries, if it carries one.
Status Pin(const Pools& pools, const Call& call, const Argument& argument,
           CheckedArgument& checked) {
  LOSSD_ASSIGN_OR_RETURN(Device* const device, pools.FindDevice(argument.device, checked.name));
  if (device == nullptr) return Ok{};
  if (checked.resident != nullptr && !checked.IsOn(device) &&
      (call.on_mismatch != OnMismatch::kCopy || checked.StaysPut())) {
    const std::string actual = JoinWords(NamesOf(checked.devices));
    return Violation{
        .reason = reason::kDeviceMismatch,
        .arguments = {checked.name},
        .message = absl::StrCat(Quote(checked.name), " is said to be on ", device->name(),
                                ", but is a resident of ", actual, "."),
        .expected = device->name(),
        .actual = actual,
        .fix = absl::StrCat("move it to ", device->name(), MismatchAlternative(checked))};
  }
  checked.devices = {device};
  return Ok{};
}

// Returns whether the argument's type and shape are known.
bool AddArgument(const Engine& engine, const Call& call, const Argument& argument,
                 const std::string& name, CheckedCall& checked, Violations& violations) {
  CheckedArgument& added = checked.arguments.emplace_back();
  added.name = Clip(name);
  added.origin = Clip(argument.origin, kOriginBytes);
  const bool resolved = Collect(Resolve(engine.store(), argument, added), violations);
  Collect(Pin(engine.pools, call, argument, added), violations);
  if (added.origin.empty()) added.origin = "call argument";
  return resolved;
}

void CheckGradientFields(const Call& call, Violations& violations) {
  const auto needs_wrt = [&](const std::string& field) {
    violations.push_back({.reason = reason::kMissingArgument,
                          .arguments = {"wrt", field},
                          .message = Quote(field) + " is set, but 'wrt' asks for no gradient.",
                          .fix = "name the arguments whose gradients you want in 'wrt'."});
  };
  const bool wants_none = call.wrt.empty() && call.accumulate.empty();
  if (wants_none && call.grad_output) needs_wrt(kGradOutput);
  if (wants_none && call.gradients_only) needs_wrt("gradients_only");
  if (call.keep && call.gradients_only) {
    violations.push_back(BadOption("gradients_only", "True", "False when the output is kept",
                                   "leave out 'keep' or 'gradients_only'."));
  }
}

void CheckGradOutput(const Operand& given, const Shape& output_shape, Violations& violations) {
  if (!IsFloat(given.dtype)) {
    const std::string actual(DTypeName(given.dtype));
    violations.push_back({.reason = reason::kDTypeMismatch,
                          .arguments = {kGradOutput},
                          .message = "'grad_output' is " + actual + ", but needs a float type.",
                          .expected = "a float type",
                          .actual = actual,
                          .fix = "convert 'grad_output' to float32."});
  }
  if (given.shape != output_shape) {
    const std::string expected = FormatShape(output_shape);
    violations.push_back(
        {.reason = reason::kShapeMismatch,
         .arguments = {kGradOutput},
         .message = absl::StrCat("'grad_output' has shape ", FormatShape(given.shape),
                                 ", but the output has shape ", expected, "."),
         .expected = expected,
         .actual = FormatShape(given.shape),
         .fix = "give 'grad_output' the shape " + expected + "."});
  }
}

// Runs the op's sizing pass.
void Size(const Call& call, CheckedCall& checked, Violations& violations) {
  checked.bound.gradients_only = call.gradients_only;
  for (const std::string& name : checked.bound.wrt) {
    if (std::ranges::find(call.accumulate, name) != call.accumulate.end())
      checked.bound.accumulated.push_back(name);
  }
  if (call.grad_output) checked.bound.operands.push_back(checked.arguments.back());
  const CheckedArgument* const cut = FindCut(checked);
  checked.bound.is_in_host_memory =
      cut != nullptr &&
      std::ranges::all_of(cut->resident->values.layout().devices, &Device::UsesHostMemory);
  checked.plan = CallPlan::Of(checked.bound, nullptr);
  const std::string& cause = checked.plan.workspace_cause.argument;
  const auto given = call.options.find(cause);
  const bool is_given = given != call.options.end() && given->second != Value();
  checked.has_default_workspace = checked.bound.options.values().contains(cause) && !is_given;
  Collect(CheckLayout("output", DType::kFloat32, checked.plan.output_shape), violations);
  if (call.grad_output)
    CheckGradOutput(checked.arguments.back(), checked.plan.output_shape, violations);
}

void Check(const Engine& engine, const Call& call, const Op& op, CheckedCall& checked,
           Violations& violations) {
  if (!Collect(CheckListLengths(call, op), violations)) return;
  bool resolved = true;
  for (const Argument& argument : call.arguments) {
    resolved &= AddArgument(engine, call, argument, argument.name, checked, violations);
  }
  const std::vector<Operand> operands(checked.arguments.begin(), checked.arguments.end());
  if (call.grad_output) {
    resolved &= AddArgument(engine, call, *call.grad_output, kGradOutput, checked, violations);
  }
  if (resolved) {
    std::vector<std::string> wrt = call.wrt;
    wrt.insert(wrt.end(), call.accumulate.begin(), call.accumulate.end());
    Result<BoundCall> bound = Bind(op, operands, call.options, wrt);
    if (Collect(bound, violations)) {
      checked.bound = *std::move(bound);
      if (Collect(CheckShards(checked), violations)) Size(call, checked, violations);
    }
  } else {
    BoundOptions::Bind(op.options, call.options, violations);
  }
  CheckGradientFields(call, violations);
  const Result<Device*> device = engine.pools.FindDevice(call.device, "device");
  if (Collect(device, violations)) checked.named_device = *device;
  if (call.keep) Collect(engine.store().CheckNaming(*call.keep), violations);
}

}  // namespace

bool CheckedArgument::IsOn(const Device* device) const {
  return std::find(devices.begin(), devices.end(), device) != devices.end();
}

bool CheckedCall::Returns(const ResultSpec& result) const {
  using Role = ResultSpec::Role;
  if (result.role == Role::kOutput || result.role == Role::kExtra) return !bound.gradients_only;
  return result.role == Role::kGradient;
}

bool CheckedCall::Sends(const ResultSpec& result) const {
  return Returns(result) && !(keep && result.role == ResultSpec::Role::kOutput);
}

bool CheckedCall::ResizeWorkspace(int64_t limit) {
  BoundCall resized = bound;
  resized.options.Set(plan.workspace_cause.argument, limit);
  Violations violations;
  bound.op->check(resized, violations);
  if (!violations.empty() || limit == 0) return false;
  bound = std::move(resized);
  plan = CallPlan::Of(bound, nullptr);
  return true;
}

void CheckedCall::Report(Violations violations, Error& error) const {
  if (violations.empty()) return;
  for (Violation& violation : violations) {
    violation.message = absl::StrCat(label, ": ", violation.message);
    violation.call_index = index;
    error.violations.push_back(std::move(violation));
  }
  for (const CheckedArgument& argument : arguments) {
    error.arguments.push_back({argument.name, argument.dtype, argument.shape,
                               absl::StrJoin(NamesOf(argument.devices), ","), argument.origin,
                               index});
  }
}

CheckedCall CheckCall(const Engine& engine, const ComputeRequest& request, int index,
                      Error& error) {
  const Call& call = request.calls[index];
  const Result<const Op*> op = FindOp(call.op);
  CheckedCall checked = {.index = index, .on_mismatch = call.on_mismatch, .keep = call.keep};
  if (!op.ok()) {
    checked.label = absl::StrCat("call ", index);
  } else {
    checked.label =
        request.calls.size() > 1 ? absl::StrCat(call.op, " (call ", index, ")") : call.op;
  }
  Violations violations;
  if (Collect(op, violations)) Check(engine, call, **op, checked, violations);
  if (violations.empty()) CheckAccumulated(call, request.ticket, checked, violations);
  checked.Report(std::move(violations), error);
  return checked;
}

}  // namespace lossd::server
