#include "server/engine/execution.h"

#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "kernels/math/elements.h"
#include "kernels/math/lane.h"
#include "server/engine/accumulation.h"
#include "server/engine/shared_tensors.h"

namespace lossd::server {
namespace {

// Up to 8 bytes of a buffer, in the low bytes of the result.
Result<uint64_t> ReadWord(const BufferPtr& buffer, int64_t offset, int size) {
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes read, buffer->device->Download(buffer, offset, size));
  uint64_t word = 0;
  std::memcpy(&word, read.bytes.data(), size);
  return word;
}

// One element, in memory of its own that kernels::Load may read as any type.
struct Element {
  alignas(uint64_t) std::byte bytes[sizeof(uint64_t)] = {};
};

// Zero if the device fails just then; the call fails either way.
Element ReadElement(const CheckedArgument& argument, int64_t index) {
  const int size = ElementSize(argument.dtype);
  const Result<uint64_t> word = ReadWord(argument.buffer, index * size, size);
  Element element;
  if (word.ok()) std::memcpy(element.bytes, &*word, size);
  return element;
}

std::string FormatElement(DType dtype, const Element& element) {
  if (IsFloat(dtype))
    return absl::StrCat(kernels::Load(kernels::FloatsIn{element.bytes, dtype}, 0));
  if (dtype == DType::kUint64) return absl::StrCat(__builtin_bit_cast(uint64_t, element));
  return absl::StrCat(kernels::Load(kernels::IndicesIn{element.bytes, dtype}, 0));
}

Violation Explain(const Program::Check& check, const CheckedArgument& argument, int64_t index) {
  std::vector<int64_t> position = PositionOf(index, argument.shape);
  const BadElement bad = {
      .index = index,
      .where = Quote(argument.name) + (position.empty() ? "" : FormatShape(position)),
      .value = FormatElement(argument.dtype, ReadElement(argument, index)),
      .integer_at =
          [&](int64_t i) {
            const Element element = ReadElement(argument, i);
            return kernels::Load(kernels::IndicesIn{element.bytes, argument.dtype}, 0);
          },
  };
  Violation violation = check.explain(bad);
  violation.arguments = {argument.name};
  violation.actual = bad.value;
  violation.position = std::move(position);
  return violation;
}

Status CheckValues(const CheckedCall& call, const Program::Stage& stage) {
  Violations violations;
  for (const Program::Check& check : stage.checks) {
    LOSSD_ASSIGN_OR_RETURN(const uint64_t first_bad,
                           ReadWord(call.workspace, check.slot_offset, sizeof(int64_t)));
    if (first_bad == kernels::kNoneBad) continue;
    violations.push_back(Explain(check, *FindNamed(call.arguments, check.argument),
                                 static_cast<int64_t>(first_bad)));
  }
  if (!violations.empty()) return Error{std::move(violations)};
  return Ok{};
}

// To one of eight sizes for each power of two, so that a device can reuse what it has freed.
int64_t RoundedUp(int64_t rows) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows / 8 + 1)));
  return kernels::CeilDiv(rows, step) * step;
}

}  // namespace

Status Execution::Begin() {
  LOSSD_RETURN_IF_ERROR(CopySharedArguments(call_));
  memory_.workspace = call_.workspace->address();
  for (const CheckedArgument& argument : call_.arguments) {
    if (argument.resident != nullptr && argument.resident->On(call_.device) == nullptr) {
      LOSSD_RETURN_IF_ERROR(call_.device->Copy(argument.resident->Readable(), *argument.buffer));
    }
    memory_.arguments[argument.name] = argument.buffer->address();
  }
  for (const BufferPtr& result : call_.results) memory_.results.push_back(result->address());
  stages_ = Program(call_.bound, &memory_).stages();
  return Ok{};
}

TaskState Execution::LaunchLoops(const Cancellation& cancellation, Stream& stream) {
  // A GPU stands idle at each pause.
  const int64_t turns_at_once = call_.device->UsesHostMemory() ? 1 : 4;
  const Scratch scratch =
      Scratch(call_.workspace->address(), call_.workspace->size()).subspan(call_.workspace_bytes);
  for (; loop_ < stages_[stage_].loops.size(); ++loop_, turn_ = 0) {
    const Program::Loop& loop = stages_[stage_].loops[loop_];
    while (turn_ < loop.turns) {
      for (const Kernel& kernel : loop.kernels(turn_++))
        stream.LaunchCancellable(kernel, scratch, cancellation);
      if (turn_ < loop.turns && turn_ % turns_at_once == 0) return TaskState::kPaused;
    }
  }
  return TaskState::kDone;
}

Status Execution::AllocateLateResult(Program::LateResult late) {
  LOSSD_ASSIGN_OR_RETURN(const uint64_t rows,
                         ReadWord(call_.results[late.count], 0, sizeof(int64_t)));
  const Program::ResultSpec& spec = call_.result_specs[late.values];
  Result<BufferPtr> values = call_.device->ReserveAndAllocate(
      ByteCount(spec.dtype, {{RoundedUp(static_cast<int64_t>(rows)), spec.shape[1]}}));
  if (!values.ok()) return ForGradient(std::move(values).error(), call_, spec.name);
  memory_.results[late.values] = (*values)->address();
  call_.results[late.values] = *std::move(values);
  stages_ = Program(call_.bound, &memory_).stages();
  return Ok{};
}

Result<TaskState> Execution::Advance(const Cancellation& cancellation, Stream& stream) {
  if (stages_.empty()) LOSSD_RETURN_IF_ERROR(Begin());
  for (; stage_ < stages_.size(); ++stage_, loop_ = 0) {
    const TaskState state = LaunchLoops(cancellation, stream);
    LOSSD_RETURN_IF_ERROR(stream.Finish());
    LOSSD_RETURN_IF_ERROR(cancellation.Check());
    if (state == TaskState::kPaused) return state;
    LOSSD_RETURN_IF_ERROR(CheckValues(call_, stages_[stage_]));
    if (const auto late = stages_[stage_].counts) LOSSD_RETURN_IF_ERROR(AllocateLateResult(*late));
  }
  LOSSD_RETURN_IF_ERROR(CopySharedResults(call_));
  return TaskState::kDone;
}

CallResult Execution::Results() const {
  using Role = Program::ResultSpec::Role;
  CallResult result = {.device = call_.device->name()};
  std::vector<DeviceTensor> gradients;
  for (size_t i = 0; i < call_.results.size(); ++i) {
    const Program::ResultSpec& spec = call_.result_specs[i];
    if (!call_.Returns(spec)) continue;
    DeviceTensor tensor = {spec.name, spec.dtype, spec.shape, call_.results[i]};
    if (call_.shared_results[i]) tensor.shared_offset = call_.shared_results[i]->offset;
    if (spec.role == Role::kOutput) {
      result.output = std::move(tensor);
    } else {
      (spec.role == Role::kGradient ? gradients : result.extras).push_back(std::move(tensor));
    }
  }
  for (const std::string& name : call_.bound.wrt) {
    if (!call_.bound.Accumulates(name)) result.gradients.push_back(*FindNamed(gradients, name));
  }
  for (const CheckedArgument& argument : call_.arguments) {
    const bool misplaced = !argument.devices.empty() && !argument.IsOn(call_.device);
    const bool absent = argument.resident && argument.resident->On(call_.device) == nullptr;
    if (misplaced || absent) result.copied.push_back(argument.name);
    if (argument.resident) result.versions[argument.name] = argument.resident->info.version;
  }
  return result;
}

}  // namespace lossd::server
