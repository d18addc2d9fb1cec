#include "kernels/math/cross_entropy.h"

#include "kernels/math/elements.h"
#include "kernels/math/exp_log.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/row_sum.h"

namespace lossd::kernels::reference {
namespace {

// Returns whether the row's first maximum is its target.
bool RunRow(const CrossEntropy& args, int64_t row, float* exps) {
  const int64_t start = RowStart(args, row);
  const auto at = [&](int64_t c) { return start + c * args.inner; };
  const int64_t target = args.targets != nullptr ? args.targets[row] : -1;
  if (args.targets != nullptr && target == args.ignore_index) {
    args.losses[row] = 0.0F;
    for (int64_t c = 0; c < args.classes; ++c) Store(args.grad_logits, at(c), 0.0F);
    return false;
  }

  const auto logit = [&](int64_t c) { return Load(args.logits, at(c)); };
  float maximum = -kInfinity;
  int64_t best = 0;
  for (int64_t c = 0; c < args.classes; ++c) {
    if (logit(c) > maximum) {
      maximum = logit(c);
      best = c;
    }
  }
  const auto maximum_of = [&](int64_t first, int64_t count) {
    float largest = -kInfinity;
    for (int64_t c = first; c < first + count; ++c)
      largest = logit(c) > largest ? logit(c) : largest;
    return largest;
  };
  const Smoothing smoothing = SmoothingOf(args);
  const auto mass = [&](int64_t c) {
    const float one_hot = c == target ? 1.0F : 0.0F;
    return ClassMass(args.targets != nullptr ? one_hot : Load(args.probabilities, at(c)),
                     LoadWeight(args.class_weights, c), smoothing);
  };

  PairTree exp_sums;
  PairTree masses;
  PairTree shortfalls;
  ForEachBlock(args.classes, [&](int64_t first, int64_t count) {
    const auto sum = [&](auto term) {
      return RowSum(count, [&](int64_t i) { return term(first + i); });
    };
    const float block_maximum = maximum_of(first, count);
    const float base = BaseOf(block_maximum);
    exp_sums.Add(sum([&](int64_t c) { return exps[c] = Exp(logit(c) - base); }) *
                 BlockFactor(block_maximum, maximum));
    if (HasOneMass(args)) return;
    const float block_mass = sum(mass);
    const float shortfall = sum([&](int64_t c) { return Shortfall(mass(c), logit(c), base); });
    masses.Add(block_mass);
    shortfalls.Add(BlockShortfall(shortfall, block_mass, block_maximum, maximum));
  });
  const float exp_sum = exp_sums.Total();
  const float log_sum = Log(exp_sum);
  const float total_mass =
      HasOneMass(args) ? LoadWeight(args.class_weights, target) : masses.Total();
  const float loss = HasOneMass(args) ? Weigh(total_mass, Surprise(logit(target), maximum, log_sum))
                                      : SpreadLoss(total_mass, log_sum, shortfalls.Total());

  const float upstream = Load(args.upstream, row);
  ForEachBlock(args.classes, [&](int64_t first, int64_t count) {
    const float scale = BlockFactor(maximum_of(first, count), maximum) *
                        SoftmaxScale(upstream, total_mass, exp_sum);
    for (int64_t c = first; c < first + count; ++c) {
      if (HasOneMass(args)) {
        Store(args.grad_logits, at(c),
              c == target ? LogitGradient(exps[c], total_mass, scale, upstream)
                          : MasslessGradient(exps[c], scale));
        continue;
      }
      const float surprise = Surprise(logit(c), maximum, log_sum);
      Store(args.grad_logits, at(c), LogitGradient(exps[c], mass(c), scale, upstream));
      Store(args.grad_probabilities, at(c),
            ProbabilityGradient(surprise, LoadWeight(args.class_weights, c), smoothing, upstream));
    }
  });
  args.losses[row] = Canonical(loss);
  return best == target && IsNumber(exp_sum);
}

}  // namespace

void RunCrossEntropy(const CrossEntropy& args, Range rows, float* scratch) {
  int64_t correct = 0;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (RunRow(args, row, scratch)) ++correct;
  }
  if (args.correct != nullptr) AddCount(args.correct, correct);
}

}  // namespace lossd::kernels::reference
