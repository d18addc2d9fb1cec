#include "server/framework/program.h"

#include <algorithm>
#include <utility>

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

const void* Site::UploadBytes(ByteSpan bytes) {
  std::byte* const to = WorkspaceBytes(std::ssize(bytes));
  program_->stage().writes.push_back({index_, {bytes.begin(), bytes.end()}, to});
  return to;
}

void* Site::ReceiveBytes(const void* from, int64_t bytes, int64_t most) {
  if (reaches_home()) return const_cast<void*>(from);
  std::byte* const to = WorkspaceBytes(most);
  Fetch(*program_, from, to, bytes);
  return to;
}

size_t Site::Read(const int64_t* words, int64_t count) {
  size_t& slots = program_->plan_.words;
  program_->stage().reads.push_back({index_, words, slots, count});
  return std::exchange(slots, slots + count);
}

std::byte* Site::WorkspaceBytes(int64_t bytes) {
  const CallPlan::Memory* const memory = program_->memory_;
  int64_t& used = program_->plan_.workspace_bytes[index_];
  std::byte* const address = memory != nullptr ? memory->workspaces[index_] + used : nullptr;
  used = std::min(kTooLarge, used + Aligned(bytes));
  return address;
}

std::byte* Shard::Locate(const std::vector<Piece>& pieces, int64_t row_bytes, Link link) {
  for (const Piece& piece : pieces) {
    const bool is_reached = piece.site == index() || program().call_.is_in_host_memory;
    if (is_reached && piece.rows.first <= rows_.first && rows_.end() <= piece.rows.end())
      return From(piece.address, (rows_.first - piece.rows.first) * row_bytes);
  }
  auto* const own = Workspace<std::byte>(rows_.count * row_bytes);
  for (const Piece& piece : pieces) {
    const int64_t first = std::max(rows_.first, piece.rows.first);
    const int64_t bytes = (std::min(rows_.end(), piece.rows.end()) - first) * row_bytes;
    if (bytes <= 0) continue;
    link(piece.site, From(piece.address, (first - piece.rows.first) * row_bytes),
         From(own, (first - rows_.first) * row_bytes), bytes);
  }
  return own;
}

kernels::FloatsIn Shard::Floats(std::string_view argument) {
  if (!program().call_.Has(argument)) return {};
  const Operand& operand = program().call_[argument];
  const Rows all = RowsOf(operand.shape);
  const auto address = [&](int shard) {
    return const_cast<std::byte*>(program().AddressOf(argument, shard));
  };
  std::vector<Piece> pieces;
  pieces.reserve(operand.shards.size());
  for (int site = 0; site < std::ssize(operand.shards); ++site)
    pieces.push_back({site, operand.shards[site], address(site)});
  if (pieces.empty()) pieces.push_back({program().index(), {0, all.count}, address(0)});
  const auto fetch = [&](int site, std::byte* there, std::byte* here, int64_t bytes) {
    program().stage().transfers.push_back({site, there, index(), here, bytes});
  };
  return {Locate(pieces, ByteCount(operand.dtype, {{all.width}}), fetch), operand.dtype};
}

const std::vector<Shard::Piece>& Shard::GradientPieces(const Operand& operand) {
  std::vector<Piece>& pieces = program().gradient_pieces_[operand.name];
  if (!pieces.empty()) return pieces;
  const Rows all = RowsOf(operand.shape);
  ResultSpec spec = program().GradientSpec(operand);
  spec.is_shard = true;
  for (spec.site = 0; spec.site < std::ssize(operand.shards); ++spec.site) {
    spec.shape[0] = operand.shards[spec.site].count;
    pieces.push_back({spec.site, operand.shards[spec.site], program().AddResult(spec)});
  }
  if (pieces.empty()) {
    auto* const whole = static_cast<std::byte*>(program().Gradient(operand.name).data);
    pieces.push_back({program().index(), {0, all.count}, whole});
  }
  for (const Piece& piece : pieces) {
    const int64_t first = std::max(piece.rows.first, worked_rows_);
    if (first >= piece.rows.end()) continue;
    Shard(program(), piece.site, piece.rows, worked_rows_)
        .Zero(From(piece.address, ByteCount(spec.dtype, {{first - piece.rows.first, all.width}})),
              spec.dtype, (piece.rows.end() - first) * all.width);
  }
  return pieces;
}

kernels::FloatsOut Shard::Gradient(std::string_view argument) {
  if (!program().call_.WantsGradient(argument)) return {};
  const Operand& operand = program().call_[argument];
  const DType dtype = program().GradientSpec(operand).dtype;
  const auto send = [&](int site, std::byte* there, std::byte* here, int64_t bytes) {
    program().homeward_.push_back({index(), here, site, there, bytes});
  };
  return {Locate(GradientPieces(operand), ByteCount(dtype, {{RowsOf(operand.shape).width}}), send),
          dtype};
}

size_t Shard::AddListedRows(const std::string& argument, int64_t most_rows, ListRows list) {
  const bool is_shard = !program().call_[argument].shards.empty();
  auto* const count = reinterpret_cast<int64_t*>(program().AddResult(
      {Role::kAccumulatedRows, argument, DType::kInt64, {1 + most_rows}, index(), is_shard}));
  Launch(list(count, From(count, 1)));
  return program().plan_.results.back().count_slot = Read(count);
}

std::byte* Shard::UnsummedGradient(const std::string& argument, const TermsLayout& layout,
                                   ListRows list) {
  AddListedRows(argument, layout.most_rows, list);
  return program().AddResult({.role = Role::kAccumulated,
                              .name = argument,
                              .dtype = DType::kUint8,
                              .shape = {layout.bytes()},
                              .site = index(),
                              .terms = layout});
}

float* Shard::SparseGradient(const std::string& argument, int64_t most_rows,
                             std::optional<int64_t> late_rows, ListRows list) {
  // Up to this, room for every id costs less than the wait for the count of distinct ones.
  constexpr int64_t kMostUncountedBytes = 64 << 20;
  const Operand& table = program().call_[argument];
  const bool is_shard = !table.shards.empty();
  const size_t slot = AddListedRows(argument, most_rows, list);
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
    shards.emplace_back(*this, std::ssize(shards), rows, RowsOf(call_[argument].shape).count);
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

Program::Slot Program::NewSlot() {
  // Side by side, they take one launch to fill and one copy to read.
  constexpr int64_t kSlots = kDeviceAlignment / sizeof(int64_t);
  const int64_t place = slot_count_++ % kSlots;
  if (place == 0) {
    slots_ = Workspace<int64_t>(kSlots);
    Launch(kernels::Fill{slots_, kSlots, sizeof(int64_t), kernels::kNoneBad});
  }
  return {From(slots_, place), Read(From(slots_, place))};
}

int64_t* Program::NewCheck(std::string argument, Explain explain) {
  const Slot slot = NewSlot();
  plan_.checks.push_back({std::move(argument), slot.number, std::move(explain)});
  return slot.word;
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
