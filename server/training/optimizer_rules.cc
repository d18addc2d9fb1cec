// Each optimizer's declaration.

#include <cmath>
#include <utility>

#include "common/text.h"
#include "server/framework/op.h"
#include "server/training/optimizers.h"

namespace lossd::server {
namespace {

using kernels::UpdateRates;
using kernels::UpdateRule;

constexpr double kLargest = 1e38;

OptionSpec Rate(const char* name, double default_value, double highest = kLargest) {
  return Number(name, default_value, 0, highest, "");
}

std::vector<OptionSpec> WithCommon(double lr, double weight_decay, std::vector<OptionSpec> own) {
  own.insert(own.begin(), {Rate("lr", lr), Rate("weight_decay", weight_decay), Flag("maximize", ""),
                           Number("scale", 1, -kLargest, kLargest, "")});
  return own;
}

float Single(double value) { return static_cast<float>(value); }

// By multiplications, since the bits of std::pow differ between libraries.
double Power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

Status CheckSgd(const BoundOptions& settings) {
  if (!settings.Flag("nesterov") ||
      (settings.Number("momentum") != 0 && settings.Number("dampening") == 0))
    return Ok{};
  return BadOption("nesterov", "True", "False without momentum, or with dampening",
                   "give a momentum and no dampening, or leave it out.");
}

void SetSgdRates(const BoundOptions& settings, Optimizer::Progress progress, UpdateRates& rates) {
  rates.first_decay = Single(settings.Number("momentum"));
  rates.first_share = Single(progress.first_is_new ? 1 : 1 - settings.Number("dampening"));
  rates.nesterov = settings.Flag("nesterov");
}

Optimizer Sgd() {
  return {.name = "sgd",
          .rule = UpdateRule::kSgd,
          .options = WithCommon(1e-3, 0,
                                {Rate("momentum", 0), Rate("dampening", 0), Flag("nesterov", "")}),
          .first = {.name = "momentum_buffer", .unless_zero = "momentum"},
          .check = CheckSgd,
          .set_rates = SetSgdRates};
}

void SetAdagradRates(const BoundOptions& settings, Optimizer::Progress progress,
                     UpdateRates& rates) {
  const auto earlier_steps = static_cast<double>(progress.steps - 1);
  rates.rate = Single(settings.Number("lr") / (1 + earlier_steps * settings.Number("lr_decay")));
  rates.epsilon = Single(settings.Number("eps"));
}

Optimizer Adagrad() {
  return {
      .name = "adagrad",
      .rule = UpdateRule::kAdagrad,
      .options = WithCommon(
          1e-2, 0, {Rate("lr_decay", 0), Rate("initial_accumulator_value", 0), Rate("eps", 1e-10)}),
      .second = {.name = "sum", .initial = "initial_accumulator_value"},
      .set_rates = SetAdagradRates};
}

Optimizer RowwiseAdagrad() {
  Optimizer rowwise = Adagrad();
  rowwise.name = "rowwise_adagrad";
  rowwise.rule = UpdateRule::kRowwiseAdagrad;
  rowwise.second.is_rowwise = true;
  return rowwise;
}

Status CheckBetas(const BoundOptions& settings) {
  for (const char* beta : {"beta1", "beta2"}) {
    if (settings.Number(beta) == 1) return BadOption(beta, "1", "below 1", "lower it.");
  }
  return Ok{};
}

void SetMomentRates(const BoundOptions& settings, Optimizer::Progress progress,
                    UpdateRates& rates) {
  const double beta1 = settings.Number("beta1");
  const double beta2 = settings.Number("beta2");
  rates.epsilon = Single(settings.Number("eps"));
  rates.rate = Single(settings.Number("lr") / (1 - Power(beta1, progress.steps)));
  rates.first_share = Single(1 - beta1);
  rates.second_decay = Single(beta2);
  rates.second_share = Single(1 - beta2);
  rates.second_correction = Single(std::sqrt(1 - Power(beta2, progress.steps)));
}

void SetAdamWRates(const BoundOptions& settings, Optimizer::Progress progress, UpdateRates& rates) {
  SetMomentRates(settings, progress, rates);
  rates.weight_decay = 0;
  rates.kept = Single(1 - settings.Number("lr") * settings.Number("weight_decay"));
}

void SetAdamRates(const BoundOptions& settings, Optimizer::Progress progress, UpdateRates& rates) {
  (settings.Flag("decoupled_weight_decay") ? SetAdamWRates : SetMomentRates)(settings, progress,
                                                                             rates);
}

// It adds epsilon before the second moment's correction, where Adam adds it after.
void SetSparseAdamRates(const BoundOptions& settings, Optimizer::Progress progress,
                        UpdateRates& rates) {
  SetMomentRates(settings, progress, rates);
  rates.rate *= std::exchange(rates.second_correction, 1.0F);
}

Optimizer WithMoments(const char* name, double weight_decay,
                      decltype(Optimizer::set_rates) set_rates) {
  return {
      .name = name,
      .rule = UpdateRule::kAdamW,
      .options = WithCommon(1e-3, weight_decay,
                            {Rate("beta1", 0.9, 1), Rate("beta2", 0.999, 1), Rate("eps", 1e-8)}),
      .first = {.name = "exp_avg"},
      .second = {.name = "exp_avg_sq"},
      .check = CheckBetas,
      .set_rates = set_rates};
}

Optimizer Adam() {
  Optimizer adam = WithMoments("adam", 0, SetAdamRates);
  adam.options.push_back(Flag("decoupled_weight_decay", ""));
  return adam;
}

Optimizer AdamW() { return WithMoments("adamw", 1e-2, SetAdamWRates); }

Optimizer SparseAdam() { return WithMoments("sparse_adam", 0, SetSparseAdamRates); }

}  // namespace

Result<const Optimizer*> FindOptimizer(const std::string& name) {
  static const auto& optimizers =
      *new std::vector{Sgd(), Adagrad(), RowwiseAdagrad(), Adam(), AdamW(), SparseAdam()};
  if (const Optimizer* found = FindNamed(optimizers, name)) return found;
  const std::vector<std::string> names = NamesIn(optimizers);
  return BadOption("optimizer", Quote(name), JoinQuoted(names, "or"), SuggestName(name, names));
}

}  // namespace lossd::server
