#include "server/framework/program.h"

#include <algorithm>

#include "kernels/math/lane.h"

namespace lossd::server {

using Role = Program::ResultSpec::Role;

Program::Program(const BoundCall& call, const Memory* memory) : call_(call), memory_(memory) {
  call.op->emit(call, *this);
}

kernels::FloatsIn Program::Floats(std::string_view argument) const {
  if (!call_.Has(argument)) return {};
  return {AddressOf(argument), call_[argument].dtype};
}

kernels::IndicesIn Program::Indices(std::string_view argument) const {
  return {AddressOf(argument), call_[argument].dtype};
}

kernels::FloatsOut Program::Output(DType dtype, Shape shape) {
  output_shape_ = shape;
  return {AddResult({Role::kOutput, "output", dtype, std::move(shape)}), dtype};
}

std::optional<kernels::FloatsOut> Program::SkippableOutput(DType dtype, Shape shape) {
  if (!call_.gradients_only) return Output(dtype, std::move(shape));
  output_shape_ = std::move(shape);
  return std::nullopt;
}

kernels::FloatsOut Program::Gradient(std::string_view argument) {
  if (!call_.WantsGradient(argument)) return {};
  const Operand& operand = call_[argument];
  if (call_.Accumulates(argument))
    return {AddResult({Role::kAccumulated, operand.name, DType::kFloat32, operand.shape})};
  const DType dtype = ResultType(operand.dtype);
  return {AddResult({Role::kGradient, operand.name, dtype, operand.shape}), dtype};
}

float* Program::SparseGradient(const std::string& argument, int64_t most_rows,
                               absl::FunctionRef<Kernel(int64_t* count, int64_t* rows)> list) {
  // Up to this, room for every id costs less than the wait for the count of distinct ones.
  constexpr int64_t kMostUncountedBytes = 64 << 20;
  auto* const count = reinterpret_cast<int64_t*>(
      AddResult({Role::kAccumulatedRows, argument, DType::kInt64, {1 + most_rows}}));
  Launch(list(count, From(count, 1)));
  ResultSpec values = {
      Role::kAccumulated, argument, DType::kFloat32, {most_rows, call_[argument].shape[1]}};
  if (values.bytes() > kMostUncountedBytes) {
    values.shape[0] = 0;
    stages_.back().counts = {.values = results_.size(), .count = results_.size() - 1};
    AwaitChecks();
  }
  return reinterpret_cast<float*>(AddResult(std::move(values)));
}

void* Program::Extra(std::string name, DType dtype, Shape shape) {
  return AddResult({Role::kExtra, std::move(name), dtype, std::move(shape)});
}

kernels::FloatsIn Program::GradOutput(int64_t default_count) {
  if (call_.Has(kGradOutput)) return Floats(kGradOutput);
  return {Constant(1.0F, default_count)};
}

float* Program::Constant(float value, int64_t count) {
  auto* const values = Workspace<float>(count);
  Fill(values, count, value);
  return values;
}

void Program::Launch(const Kernel& kernel) {
  Launch(Loop{1, [kernel](int64_t) { return std::vector{kernel}; }});
}

void Program::Fill(float* out, int64_t count, float value) {
  Launch(kernels::Fill{out, count, sizeof(float), kernels::ToBits(value)});
}

void Program::Zero(void* out, DType dtype, int64_t count) {
  Launch(kernels::Fill{out, count, ElementSize(dtype), 0});
}

int64_t* Program::NewCheck(std::string argument, Explain explain) {
  stages_.back().checks.push_back({std::move(argument), workspace_bytes_, std::move(explain)});
  auto* const slot = Workspace<int64_t>(1);
  Launch(kernels::Fill{slot, 1, sizeof(int64_t), kernels::kNoneBad});
  return slot;
}

const int64_t* Program::WidenIndices(const std::string& argument, kernels::WidenIndices rule,
                                     Explain explain) {
  rule.in = Indices(argument);
  rule.count = call_[argument].count();
  rule.out = Workspace<int64_t>(rule.count);
  rule.first_bad = NewCheck(argument, std::move(explain));
  Launch(rule);
  return rule.out;
}

const std::byte* Program::AddressOf(std::string_view argument) const {
  return memory_ != nullptr ? memory_->arguments.find(argument)->second : nullptr;
}

std::byte* Program::AddResult(ResultSpec spec) {
  results_.push_back(std::move(spec));
  return memory_ != nullptr ? memory_->results[results_.size() - 1] : nullptr;
}

std::byte* Program::WorkspaceBytes(int64_t bytes) {
  std::byte* const address = memory_ != nullptr ? memory_->workspace + workspace_bytes_ : nullptr;
  workspace_bytes_ = std::min(kTooLarge, workspace_bytes_ + Aligned(bytes));
  return address;
}

}  // namespace lossd::server
