#include "server/training/optimizers.h"

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "kernels/math/lane.h"

namespace lossd::server {
namespace {

constexpr char kMaster[] = "master";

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

Status AddMissingState(const Optimizer& optimizer, const BoundOptions& settings,
                       StoredTensor& parameter, Stream& stream) {
  const Optimizer::State master = {.name = parameter.info.dtype == DType::kFloat32 ? "" : kMaster};
  std::vector<Kernel> fills;
  for (const Optimizer::State* state : {&optimizer.first, &optimizer.second, &master}) {
    if (!IsUsed(*state, settings) || parameter.optimizer.tensors.contains(state->name)) continue;
    const Shape shape = *optimizer.StateShape(parameter.info, state->name);
    LOSSD_ASSIGN_OR_RETURN(BufferPtr buffer, parameter.replicas[0]->device->AllocateToStay(
                                                 ByteCount(DType::kFloat32, shape)));
    const double initial = state->initial.empty() ? 0 : settings.Number(state->initial);
    fills.emplace_back(kernels::Fill{buffer->address(), ElementCount(shape), sizeof(float),
                                     kernels::ToBits(static_cast<float>(initial))});
    parameter.optimizer.tensors[state->name] = {shape, std::move(buffer)};
  }
  for (const Kernel& fill : fills) stream.Launch(fill, {});
  return Ok{};
}

}  // namespace

Result<BoundOptions> Optimizer::Bind(const Options& given) const {
  Violations violations;
  BoundOptions bound = BoundOptions::Bind(options, given, violations);
  if (!violations.empty()) return Error{std::move(violations)};
  if (check != nullptr) LOSSD_RETURN_IF_ERROR(check(bound));
  return bound;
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

Result<Kernel> Optimizer::PrepareStep(StoredTensor& parameter, const BoundOptions& settings,
                                      const Gradient& sum, int ranks, Stream& stream) const {
  const auto& tensors = parameter.optimizer.tensors;
  const bool first_is_new = !tensors.contains(first.name);
  LOSSD_RETURN_IF_ERROR(AddMissingState(*this, settings, parameter, stream));
  kernels::UpdateRates rates = {.scale = static_cast<float>((settings.Flag("maximize") ? -1 : 1) *
                                                            settings.Number("scale") / ranks),
                                .weight_decay = static_cast<float>(settings.Number("weight_decay")),
                                .rate = static_cast<float>(settings.Number("lr"))};
  set_rates(settings, {++parameter.optimizer.steps, first_is_new}, rates);
  const auto state = [&](const std::string& wanted) {
    const auto found = tensors.find(wanted);
    return found == tensors.end() ? nullptr
                                  : reinterpret_cast<float*>(found->second.buffer->address());
  };
  Rows rows = {sum.count, RowsOf(parameter.info.shape).width};
  // Each element of a vector has its own sum.
  if (second.is_rowwise && parameter.info.shape.size() < 2) std::swap(rows.count, rows.width);
  return Kernel(kernels::Update{.rule = rule,
                                .rates = rates,
                                .gradient = sum.floats(),
                                .rows = sum.row_numbers(),
                                .count = rows.count,
                                .width = rows.width,
                                .weights = {parameter.replicas[0]->address(), parameter.info.dtype},
                                .master = state(kMaster),
                                .first = IsUsed(first, settings) ? state(first.name) : nullptr,
                                .second = state(second.name)});
}

}  // namespace lossd::server
