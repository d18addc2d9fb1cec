#include "server/training/optimizers.h"

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "kernels/math/lane.h"

namespace lossd::server {
namespace {

std::vector<std::string> StateNames(const Optimizer& optimizer, DType dtype) {
  std::vector<std::string> names = {optimizer.first.name, optimizer.second.name,
                                    dtype == DType::kFloat32 ? "" : kMaster};
  std::erase(names, "");
  return names;
}

bool IsUsed(const Optimizer::State& state, const BoundOptions& settings) {
  return !state.name.empty() &&
         (state.unless_zero.empty() || settings.Number(state.unless_zero) != 0);
}

// Returns each shard's kernels that fill it.
Result<std::vector<std::vector<Kernel>>> AddMissingState(const Optimizer& optimizer,
                                                         const BoundOptions& settings,
                                                         StoredTensor& parameter) {
  const Optimizer::State master = {.name = parameter.info.dtype == DType::kFloat32 ? "" : kMaster};
  std::vector<std::vector<Kernel>> fills(parameter.values.buffers.size());
  for (const Optimizer::State* state : {&optimizer.first, &optimizer.second, &master}) {
    if (!IsUsed(*state, settings) || parameter.optimizer.tensors.contains(state->name)) continue;
    const Shape shape = *optimizer.StateShape(parameter.info, state->name);
    LOSSD_ASSIGN_OR_RETURN(
        TensorMemory memory,
        TensorMemory::AllocateToStay(parameter.values.layout(), DType::kFloat32, shape));
    const double initial = state->initial.empty() ? 0 : settings.Number(state->initial);
    for (size_t shard = 0; shard < fills.size(); ++shard) {
      const Buffer& buffer = *memory.buffers[shard];
      fills[shard].emplace_back(kernels::Fill{buffer.address(),
                                              buffer.size() / int64_t{sizeof(float)}, sizeof(float),
                                              kernels::ToBits(static_cast<float>(initial))});
    }
    parameter.optimizer.tensors[state->name] = {shape, std::move(memory)};
  }
  return fills;
}

}  // namespace

Result<BoundOptions> Optimizer::Bind(const Options& given) const {
  Violations violations;
  BoundOptions bound = BoundOptions::Bind(options, given, violations);
  if (!violations.empty()) return Error{std::move(violations)};
  if (check != nullptr) LOSSD_RETURN_IF_ERROR(check(bound));
  return bound;
}

bool Optimizer::MovesIdleRows(const BoundOptions& settings) const {
  return settings.Number("weight_decay") != 0 || IsUsed(first, settings);
}

Result<Shape> Optimizer::StateShape(const Resident& parameter, const std::string& state) const {
  const std::vector<std::string> names = StateNames(*this, parameter.dtype);
  if (std::ranges::find(names, state) == names.end()) {
    return BadOption(
        "state", Quote(state), absl::StrCat(JoinQuoted(names, "or"), " for ", name),
        "load the state of the same kind of optimizer, for a weight of the same type.");
  }
  const bool is_rowwise = second.is_rowwise && state == second.name;
  return is_rowwise && parameter.shape.size() > 1 ? Shape{parameter.shape[0]} : parameter.shape;
}

Result<std::vector<std::vector<Kernel>>> Optimizer::PrepareStep(StoredTensor& parameter,
                                                                const BoundOptions& settings,
                                                                const std::vector<Gradient>& sums,
                                                                int ranks) const {
  const auto& tensors = parameter.optimizer.tensors;
  const bool first_is_new = !tensors.contains(first.name);
  LOSSD_ASSIGN_OR_RETURN(std::vector<std::vector<Kernel>> kernels,
                         AddMissingState(*this, settings, parameter));
  kernels::UpdateRates rates = {.scale = static_cast<float>((settings.Flag("maximize") ? -1 : 1) *
                                                            settings.Number("scale") / ranks),
                                .weight_decay = static_cast<float>(settings.Number("weight_decay")),
                                .rate = static_cast<float>(settings.Number("lr"))};
  set_rates(settings, {++parameter.optimizer.steps, first_is_new}, rates);
  for (size_t shard = 0; shard < sums.size(); ++shard) {
    const auto state = [&](const std::string& wanted) {
      const auto found = tensors.find(wanted);
      return found == tensors.end()
                 ? nullptr
                 : reinterpret_cast<float*>(found->second.memory.buffers[shard]->address());
    };
    const Gradient& sum = sums[shard];
    Rows rows = {sum.count, RowsOf(parameter.info.shape).width};
    // A vector is quicker as one row, unless each row has its own state.
    if (rows.width == 1 && sum.rows == nullptr && !second.is_rowwise)
      std::swap(rows.count, rows.width);
    if (rows.count == 0 || rows.width == 0) continue;  // There can be very many empty rows.
    kernels[shard].emplace_back(kernels::Update{
        .rule = rule,
        .rates = rates,
        .gradient = sum.floats(),
        .rows = sum.row_numbers(),
        .count = rows.count,
        .width = rows.width,
        .weights = {parameter.values.buffers[shard]->address(), parameter.info.dtype},
        .master = state(kMaster),
        .first = IsUsed(first, settings) ? state(first.name) : nullptr,
        .second = state(second.name),
        .terms = sum.terms()});
  }
  return kernels;
}

}  // namespace lossd::server
