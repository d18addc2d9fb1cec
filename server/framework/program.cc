#include "server/framework/program.h"

#include <algorithm>

#include "kernels/math/lane.h"

namespace lossd::server {

using Role = ResultSpec::Role;

bool Site::is_home() const { return index_ == program_->index(); }

bool Site::reaches_home() const { return is_home() || program_->call_.is_in_host_memory; }

float* Site::Constant(float value, int64_t count) {
  auto* const values = Workspace<float>(count);
  Fill(values, count, value);
  return values;
}

void Site::Launch(const Kernel& kernel) {
  Launch(1, [kernel](int64_t) { return std::vector{kernel}; });
}

void Site::Launch(int64_t turns, std::function<std::vector<Kernel>(int64_t)> kernels) {
  program_->stage().loops.push_back({index_, turns, std::move(kernels)});
}

void Site::Fill(float* out, int64_t count, float value) {
  Launch(kernels::Fill{out, count, sizeof(float), kernels::ToBits(value)});
}

void Site::Zero(void* out, DType dtype, int64_t count) {
  Launch(kernels::Fill{out, count, ElementSize(dtype), 0});
}

void Site::Fetch(const Site& source, const void* from, void* to, int64_t bytes) {
  if (bytes > 0) program_->stage().transfers.push_back({source.index_, from, index_, to, bytes});
}

kernels::FloatsIn Site::Receive(kernels::FloatsIn from, int64_t count, int64_t most) {
  const int size = ElementSize(from.type);
  return {ReceiveBytes(from.data, count * size, most * size), from.type};
}

void* Site::ReceiveBytes(const void* from, int64_t bytes, int64_t most) {
  if (reaches_home()) return const_cast<void*>(from);
  std::byte* const to = WorkspaceBytes(most);
  Fetch(*program_, from, to, bytes);
  return to;
}

size_t Site::Read(const int64_t* word) {
  program_->stage().reads.push_back({index_, word, program_->plan_.words});
  return program_->plan_.words++;
}

std::byte* Site::WorkspaceBytes(int64_t bytes) {
  const CallPlan::Memory* const memory = program_->memory_;
  int64_t& used = program_->plan_.workspace_bytes[index_];
  std::byte* const address = memory != nullptr ? memory->workspaces[index_] + used : nullptr;
  used = std::min(kTooLarge, used + Aligned(bytes));
  return address;
}

kernels::FloatsIn Shard::Floats(std::string_view argument) {
  if (!program().call_.Has(argument)) return {};
  const Operand& operand = program().call_[argument];
  if (!operand.shards.empty()) return {program().AddressOf(argument, index()), operand.dtype};
  const int64_t width = RowsOf(operand.shape).width;
  return Receive(From(program().Floats(argument), rows_.first * width), rows_.count * width);
}

kernels::FloatsOut Shard::Gradient(std::string_view argument) {
  if (!program().call_.WantsGradient(argument)) return {};
  const Operand& operand = program().call_[argument];
  if (!operand.shards.empty()) {
    ResultSpec spec = program().GradientSpec(operand);
    spec.shape[0] = rows_.count;
    spec.site = index();
    spec.is_shard = true;
    return {program().AddResult(spec), spec.dtype};
  }
  const int64_t width = RowsOf(operand.shape).width;
  const kernels::FloatsOut at_home = From(program().Gradient(argument), rows_.first * width);
  if (reaches_home()) return at_home;
  const Shape shape = {rows_.count, width};
  const kernels::FloatsOut own = Workspace(at_home.type, shape);
  program().homeward_.push_back(
      {index(), own.data, program().index(), at_home.data, ByteCount(own.type, shape)});
  return own;
}

float* Shard::SparseGradient(const std::string& argument, int64_t most_rows,
                             std::optional<int64_t> late_rows,
                             absl::FunctionRef<Kernel(int64_t* count, int64_t* rows)> list) {
  // Up to this, room for every id costs less than the wait for the count of distinct ones.
  constexpr int64_t kMostUncountedBytes = 64 << 20;
  const Operand& table = program().call_[argument];
  const bool is_shard = !table.shards.empty();
  auto* const count = reinterpret_cast<int64_t*>(program().AddResult(
      {Role::kAccumulatedRows, argument, DType::kInt64, {1 + most_rows}, index(), is_shard}));
  Launch(list(count, From(count, 1)));
  const size_t slot = program().plan_.results.back().count_slot = Read(count);
  ResultSpec values = {Role::kAccumulated,
                       argument,
                       DType::kFloat32,
                       {late_rows.value_or(most_rows), table.shape[1]},
                       index(),
                       is_shard};
  if (!late_rows && values.bytes() > kMostUncountedBytes) {
    program().AwaitCounts();
    values.shape[0] = program().Word(slot).value_or(0);
  }
  return reinterpret_cast<float*>(program().AddResult(std::move(values)));
}

CallPlan CallPlan::Of(const BoundCall& call, const Memory* memory) {
  Program program(call, memory);
  call.op->emit(call, program);
  if (!program.homeward_.empty()) program.Run(Stage{std::move(program.homeward_)});
  program.Join();
  return std::move(program.plan_);
}

Program::Program(const BoundCall& call, const CallPlan::Memory* memory)
    : Site(*this, call.home), call_(call), memory_(memory) {
  size_t sites = 1;
  for (const Operand& operand : call.operands) sites = std::max(sites, operand.shards.size());
  plan_.workspace_bytes.resize(sites);
}

kernels::FloatsIn Program::Floats(std::string_view argument) const {
  if (!call_.Has(argument)) return {};
  return {AddressOf(argument), call_[argument].dtype};
}

kernels::IndicesIn Program::Indices(std::string_view argument) const {
  return {AddressOf(argument), call_[argument].dtype};
}

std::vector<Shard> Program::ShardsOf(std::string_view argument) {
  std::vector<Shard> shards;
  for (const RowRange& rows : call_.Cut(argument))
    shards.emplace_back(*this, std::ssize(shards), rows);
  return shards;
}

kernels::FloatsOut Program::Output(DType dtype, Shape shape) {
  plan_.output_shape = shape;
  return {AddResult({Role::kOutput, "output", dtype, std::move(shape), index()}), dtype};
}

std::optional<kernels::FloatsOut> Program::SkippableOutput(DType dtype, Shape shape) {
  if (!call_.gradients_only) return Output(dtype, std::move(shape));
  plan_.output_shape = std::move(shape);
  return std::nullopt;
}

ResultSpec Program::GradientSpec(const Operand& operand) const {
  if (call_.Accumulates(operand.name))
    return {Role::kAccumulated, operand.name, DType::kFloat32, operand.shape, index()};
  return {Role::kGradient, operand.name, ResultType(operand.dtype), operand.shape, index()};
}

kernels::FloatsOut Program::Gradient(std::string_view argument) {
  if (!call_.WantsGradient(argument)) return {};
  const auto [gradient, is_new] = gradients_.try_emplace(std::string(argument));
  if (is_new) {
    const ResultSpec spec = GradientSpec(call_[argument]);
    gradient->second = {AddResult(spec), spec.dtype};
  }
  return gradient->second;
}

void* Program::Extra(std::string name, DType dtype, Shape shape) {
  return AddResult({Role::kExtra, std::move(name), dtype, std::move(shape), index()});
}

kernels::FloatsIn Program::GradOutput(int64_t default_count) {
  if (call_.Has(kGradOutput)) return Floats(kGradOutput);
  return {Constant(1.0F, default_count)};
}

int64_t* Program::NewCheck(std::string argument, Explain explain) {
  // Side by side, they take one launch to fill and one copy to read.
  constexpr int64_t kSlots = kDeviceAlignment / sizeof(int64_t);
  const int64_t slot = std::ssize(plan_.checks) % kSlots;
  if (slot == 0) {
    check_slots_ = Workspace<int64_t>(kSlots);
    Launch(kernels::Fill{check_slots_, kSlots, sizeof(int64_t), kernels::kNoneBad});
  }
  int64_t* const first_bad = From(check_slots_, slot);
  plan_.checks.push_back({std::move(argument), Read(first_bad), std::move(explain)});
  return first_bad;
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

void Program::AwaitCounts() {
  if (!plan_.awaited_count && !Word(plan_.words - 1)) plan_.awaited_count = plan_.words - 1;
  AwaitChecks();
}

void Program::Join() {
  if (plan_.workspace_bytes.size() > 1) AwaitChecks();
}

std::optional<int64_t> Program::Word(size_t slot) const {
  return memory_ != nullptr ? memory_->words[slot] : std::nullopt;
}

void Program::Run(Stage stage) {
  plan_.schedule.emplace_back(std::move(stage));
  Join();
}

void Program::Run(Repeat repeat) {
  plan_.schedule.emplace_back(std::move(repeat));
  plan_.schedule.emplace_back(Stage());
}

const std::byte* Program::AddressOf(std::string_view argument, int shard) const {
  return memory_ != nullptr ? memory_->arguments.find(argument)->second[shard] : nullptr;
}

std::byte* Program::AddResult(ResultSpec spec) {
  plan_.results.push_back(std::move(spec));
  return memory_ != nullptr ? memory_->results[plan_.results.size() - 1] : nullptr;
}

}  // namespace lossd::server
