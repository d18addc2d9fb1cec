#include "server/training/optimizers.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "kernels/math/lane.h"
#include "server/ops/op.h"

namespace lossd::server {
namespace {

using kernels::UpdateRule;

constexpr char kMaster[] = "master";
constexpr double kLargest = 1e38;

OptionSpec Rate(const char* name, double default_value, double highest = kLargest) {
  return Number(name, default_value, 0, highest, "");
}

std::vector<OptionSpec> WithCommon(double lr, double weight_decay, std::vector<OptionSpec> own) {
  own.insert(own.begin(), {Rate("lr", lr), Rate("weight_decay", weight_decay), Flag("maximize", ""),
                           Number("scale", 1, -kLargest, kLargest, "")});
  return own;
}

std::vector<Optimizer> MakeOptimizers() {
  const auto adagrad = WithCommon(
      1e-2, 0, {Rate("lr_decay", 0), Rate("initial_accumulator_value", 0), Rate("eps", 1e-10)});
  return {
      {"sgd", UpdateRule::kSgd,
       WithCommon(1e-3, 0, {Rate("momentum", 0), Rate("dampening", 0), Flag("nesterov", "")}),
       "momentum_buffer", ""},
      {"adagrad", UpdateRule::kAdagrad, adagrad, "", "sum"},
      {"rowwise_adagrad", UpdateRule::kRowwiseAdagrad, adagrad, "", "sum"},
      {"adamw", UpdateRule::kAdamW,
       WithCommon(1e-3, 1e-2, {Rate("beta1", 0.9, 1), Rate("beta2", 0.999, 1), Rate("eps", 1e-8)}),
       "exp_avg", "exp_avg_sq"},
  };
}

// By multiplications, since the bits of std::pow differ between libraries.
double Power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

// `steps` counts this one.
kernels::UpdateRates RatesOf(UpdateRule rule, const BoundOptions& settings, int64_t steps,
                             bool first_is_new, int ranks) {
  const auto get = [&](const char* name) { return settings.Number(name); };
  const auto single = [](double value) { return static_cast<float>(value); };
  kernels::UpdateRates rates = {
      .scale = single((settings.Flag("maximize") ? -1 : 1) * get("scale") / ranks),
      .weight_decay = single(get("weight_decay")),
      .rate = single(get("lr"))};
  if (rule == UpdateRule::kSgd) {
    rates.first_decay = single(get("momentum"));
    rates.first_share = single(first_is_new ? 1 : 1 - get("dampening"));
    rates.nesterov = settings.Flag("nesterov");
    return rates;
  }
  rates.epsilon = single(get("eps"));
  if (rule != UpdateRule::kAdamW) {
    rates.rate = single(get("lr") / (1 + static_cast<double>(steps - 1) * get("lr_decay")));
    return rates;
  }
  rates.weight_decay = 0;
  rates.kept = single(1 - get("lr") * get("weight_decay"));
  rates.rate = single(get("lr") / (1 - Power(get("beta1"), steps)));
  rates.first_share = single(1 - get("beta1"));
  rates.second_decay = single(get("beta2"));
  rates.second_share = single(1 - get("beta2"));
  rates.second_correction = single(std::sqrt(1 - Power(get("beta2"), steps)));
  return rates;
}

std::vector<std::string> StateNames(const Optimizer& optimizer, DType dtype) {
  std::vector<std::string> names = {optimizer.first, optimizer.second,
                                    dtype == DType::kFloat32 ? "" : kMaster};
  std::erase(names, "");
  return names;
}

bool UsesFirst(const Optimizer& optimizer, const BoundOptions& settings) {
  return optimizer.rule == UpdateRule::kAdamW ||
         (optimizer.rule == UpdateRule::kSgd && settings.Number("momentum") != 0);
}

Status AddMissingState(const Optimizer& optimizer, const BoundOptions& settings,
                       StoredTensor& parameter, Stream& stream) {
  std::vector<Kernel> fills;
  for (const std::string& name : StateNames(optimizer, parameter.info.dtype)) {
    if (parameter.optimizer.tensors.contains(name)) continue;
    if (name == optimizer.first && !UsesFirst(optimizer, settings)) continue;
    const Shape shape = *optimizer.StateShape(parameter.info, name);
    LOSSD_ASSIGN_OR_RETURN(BufferPtr buffer, parameter.replicas[0]->device->AllocateToStay(
                                                 ByteCount(DType::kFloat32, shape)));
    const bool accumulates = name == optimizer.second && optimizer.rule != UpdateRule::kAdamW;
    const double initial = accumulates ? settings.Number("initial_accumulator_value") : 0;
    fills.emplace_back(kernels::Fill{buffer->address(), ElementCount(shape), sizeof(float),
                                     kernels::ToBits(static_cast<float>(initial))});
    parameter.optimizer.tensors[name] = {shape, std::move(buffer)};
  }
  for (const Kernel& fill : fills) stream.Launch(fill, {});
  return Ok{};
}

}  // namespace

Result<const Optimizer*> FindOptimizer(const std::string& name) {
  static const std::vector<Optimizer>& optimizers = *new auto(MakeOptimizers());
  if (const Optimizer* found = FindNamed(optimizers, name)) return found;
  const std::vector<std::string> names = NamesIn(optimizers);
  return BadOption("optimizer", Quote(name), JoinQuoted(names, "or"), SuggestName(name, names));
}

Result<BoundOptions> Optimizer::Bind(const Options& given) const {
  Violations violations;
  BoundOptions bound = BoundOptions::Bind(options, given, violations);
  if (!violations.empty()) return Error{std::move(violations)};
  for (const char* beta : {"beta1", "beta2"}) {
    if (rule == UpdateRule::kAdamW && bound.Number(beta) == 1)
      return BadOption(beta, "1", "below 1", "lower it.");
  }
  if (rule == UpdateRule::kSgd && bound.Flag("nesterov") &&
      (bound.Number("momentum") == 0 || bound.Number("dampening") != 0)) {
    return BadOption("nesterov", "True", "False without momentum, or with dampening",
                     "give a momentum and no dampening, or leave it out.");
  }
  return bound;
}

Result<Shape> Optimizer::StateShape(const Resident& parameter, const std::string& state) const {
  const std::vector<std::string> names = StateNames(*this, parameter.dtype);
  if (std::ranges::find(names, state) == names.end()) {
    return BadOption(
        "state", Quote(state), absl::StrCat(JoinQuoted(names, "or"), " for ", name),
        "load the state of the same kind of optimizer, for a weight of the same type.");
  }
  const bool is_rowwise = rule == UpdateRule::kRowwiseAdagrad && state == second;
  return is_rowwise && parameter.shape.size() > 1 ? Shape{parameter.shape[0]} : parameter.shape;
}

Result<Kernel> Optimizer::PrepareStep(StoredTensor& parameter, const BoundOptions& settings,
                                      const Gradient& sum, int ranks, Stream& stream) const {
  const auto& tensors = parameter.optimizer.tensors;
  const bool uses_first = UsesFirst(*this, settings);
  const bool first_is_new = !tensors.contains(first);
  LOSSD_RETURN_IF_ERROR(AddMissingState(*this, settings, parameter, stream));
  ++parameter.optimizer.steps;
  const auto state = [&](const std::string& wanted) {
    const auto found = tensors.find(wanted);
    return found == tensors.end() ? nullptr
                                  : reinterpret_cast<float*>(found->second.buffer->address());
  };
  Rows rows = {sum.count, RowsOf(parameter.info.shape).width};
  // Each element of a vector has its own sum.
  if (rule == UpdateRule::kRowwiseAdagrad && parameter.info.shape.size() < 2)
    std::swap(rows.count, rows.width);
  return Kernel(kernels::Update{
      .rule = rule,
      .rates = RatesOf(rule, settings, parameter.optimizer.steps, first_is_new, ranks),
      .gradient = sum.floats(),
      .rows = sum.row_numbers(),
      .count = rows.count,
      .width = rows.width,
      .weights = {parameter.replicas[0]->address(), parameter.info.dtype},
      .master = state(kMaster),
      .first = uses_first ? state(first) : nullptr,
      .second = state(second)});
}

}  // namespace lossd::server
