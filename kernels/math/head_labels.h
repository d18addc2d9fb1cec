// The formulas of one head and a class for each row.

#ifndef LOSSD_KERNELS_MATH_HEAD_LABELS_H_
#define LOSSD_KERNELS_MATH_HEAD_LABELS_H_

#include "kernels/math/cross_entropy.h"
#include "kernels/math/elements.h"
#include "kernels/math/head_formula.h"

namespace lossd::kernels {

// The target's position in a block, or -1.
LOSSD_INLINE float TargetIn(const HeadLoss& loss, int64_t block, int64_t index) {
  const int64_t target = loss.targets[index];
  return target / kBlock == block ? SmallToFloat(target % kBlock) : -1.0F;
}

// The formula of kernels/math/cross_entropy.h. If every class has a mass that depends on its
// weight, the weights are a second input.
template <bool kReadsWeights>
struct HeadCrossEntropy {
  static constexpr HeadFormula kFormula = HeadFormula::kCrossEntropy;
  static constexpr int kHeads = 1;
  static constexpr int kInputs = kReadsWeights ? 2 : 1;

  struct Summary {
    float maximum;
    float best;          // The position of the first maximum.
    float target_logit;  // Or -inf, if the target is in another block.
    float exp_sum;
    float mass;  // These two only with smoothing.
    float shortfall;
  };

  struct Normalizer {
    float maximum;
    float exp_sum;
    float mass;
  };

  template <class X>
  static LOSSD_INLINE auto MassOf(const X& x, float target, Smoothing smoothing) {
    using V = typename X::Lane;
    return ClassMass(Select(x.position == V(target), V(1.0F), V(0.0F)),
                     kReadsWeights ? x[kInputs - 1] : V(1.0F), smoothing);
  }

  template <class Row>
  static LOSSD_INLINE float MaximumOf(Row& row) {
    return CanonicalMaximum(row.Maxima([](const auto& x) LOSSD_LOOP_BODY { return x[0]; })[0]);
  }

  template <class Row>
  static LOSSD_INLINE Summary Summarize(const HeadLoss& loss, int64_t block, int64_t index,
                                        Row& row) {
    const float target = TargetIn(loss, block, index);
    const float maximum = MaximumOf(row);
    const auto picked = row.Maxima(
        [=](const auto& x) LOSSD_LOOP_BODY {
          using V = LOSSD_LANE_OF(x);
          return Select(x[0] == V(maximum), V(0.0F) - x.position, V(-kInfinity));
        },
        [=](const auto& x) LOSSD_LOOP_BODY {
          using V = LOSSD_LANE_OF(x);
          return Select(x.position == V(target), x[0], V(-kInfinity));
        });
    Summary summary = {.maximum = maximum, .best = 0.0F - picked[0], .target_logit = picked[1]};
    const float base = BaseOf(maximum);
    summary.exp_sum = Canonical(row.Sums([=](const auto& x) LOSSD_LOOP_BODY {
      using V = LOSSD_LANE_OF(x);
      return Exp(x[0] - V(base));
    })[0]);
    if (HasOneMass(loss)) return summary;

    const Smoothing smoothing = SmoothingOf(loss);
    const auto sums =
        row.Sums([=](const auto& x) LOSSD_LOOP_BODY { return MassOf(x, target, smoothing); },
                 [=](const auto& x) LOSSD_LOOP_BODY {
                   using V = LOSSD_LANE_OF(x);
                   return Shortfall(MassOf(x, target, smoothing), x[0], V(base));
                 });
    summary.mass = Canonical(sums[0]);
    summary.shortfall = Canonical(sums[1]);
    return summary;
  }

  template <class Tree>
  static LOSSD_INLINE MergedRow<Normalizer> Merge(const HeadLoss& loss, int64_t index,
                                                  BlockSummaries<Summary> blocks) {
    MergedRow<Normalizer> merged;
    float maximum = -kInfinity;
    for (int64_t b = 0; b < blocks.count; ++b) {
      if (blocks[b].maximum <= maximum) continue;
      maximum = blocks[b].maximum;
      merged.prediction = b * kBlock + static_cast<int32_t>(blocks[b].best);
    }

    Tree exps;
    Tree masses;
    Tree shortfalls;
    for (int64_t b = 0; b < blocks.count; ++b) {
      const Summary& block = blocks[b];
      exps.Add(block.exp_sum * BlockFactor(block.maximum, maximum));
      if (HasOneMass(loss)) continue;
      masses.Add(block.mass);
      shortfalls.Add(BlockShortfall(block.shortfall, block.mass, block.maximum, maximum));
    }
    const int64_t target = loss.targets[index];
    const float exp_sum = exps.Total();
    const float log_sum = Log(exp_sum);
    const float mass = HasOneMass(loss) ? LoadWeight(loss.class_weights, target) : masses.Total();
    merged.normalizer = {maximum, Canonical(exp_sum), Canonical(mass)};
    merged.values[0] =
        HasOneMass(loss)
            ? Weigh(mass, Surprise(blocks[target / kBlock].target_logit, maximum, log_sum))
            : SpreadLoss(mass, log_sum, shortfalls.Total());
    if (loss.z_loss != 0.0F)
      merged.values[0] =
          Fma(loss.z_loss * (maximum + log_sum), maximum + log_sum, merged.values[0]);
    merged.is_correct = merged.prediction == target && IsNumber(exp_sum);
    return merged;
  }

  // What a block's exponentials are multiplied by. The z-loss pushes on the softmax as mass does.
  static LOSSD_INLINE float ScaleOfBlock(const HeadLoss& loss, float block_maximum,
                                         Normalizer normalizer, float upstream) {
    float mass = normalizer.mass;
    if (loss.z_loss != 0.0F)
      mass = Fma(2.0F * loss.z_loss, normalizer.maximum + Log(normalizer.exp_sum), mass);
    return BlockFactor(block_maximum, normalizer.maximum) *
           SoftmaxScale(upstream, mass, normalizer.exp_sum);
  }

  template <class Row>
  static LOSSD_INLINE void Gradient(const HeadLoss& loss, int64_t block, int64_t index,
                                    Normalizer normalizer, RowValues arriving, Row& row) {
    const float upstream = arriving[0];
    const float target = TargetIn(loss, block, index);
    const float maximum = MaximumOf(row);
    const float base = BaseOf(maximum);
    const float scale = ScaleOfBlock(loss, maximum, normalizer, upstream);
    const bool has_one_mass = HasOneMass(loss);
    const Smoothing smoothing = SmoothingOf(loss);
    row.Write([=](const auto& x) LOSSD_LOOP_BODY {
      using V = LOSSD_LANE_OF(x);
      const V exp = Exp(x[0] - V(base));
      const V mass = has_one_mass ? V(normalizer.mass) : MassOf(x, target, smoothing);
      const V gradient = LogitGradient(exp, mass, V(scale), V(upstream));
      if (!has_one_mass) return Several<V, kInputs>{gradient};
      return Several<V, kInputs>{
          Select(x.position == V(target), gradient, MasslessGradient(exp, V(scale)))};
    });
  }
};

// The target's log-probability, and the entropy. With b a logit's distance below the maximum, over
// the temperature, S the sum of Exp(b), and `mean` that of Exp(b) * b over S:
//
//   log-probability = b of the target - Log(S)
//   entropy         = Log(S) - mean
struct HeadLogProbs {
  static constexpr HeadFormula kFormula = HeadFormula::kLogProbs;
  static constexpr int kHeads = 1;
  static constexpr int kInputs = 1;

  struct Summary {
    float maximum;
    float target_logit;  // Or -inf, if the target is in another block.
    float exp_sum;
    float moment;
  };

  struct Normalizer {
    float maximum;
    float exp_sum;
    float mean;
  };

  template <class Row>
  static LOSSD_INLINE Summary Summarize(const HeadLoss& loss, int64_t block, int64_t index,
                                        Row& row) {
    const float target = TargetIn(loss, block, index);
    const auto picked = row.Maxima([](const auto& x) LOSSD_LOOP_BODY { return x[0]; },
                                   [=](const auto& x) LOSSD_LOOP_BODY {
                                     using V = LOSSD_LANE_OF(x);
                                     return Select(x.position == V(target), x[0], V(-kInfinity));
                                   });
    const auto below = [base = BaseOf(picked[0]), cooling = loss.inverse_temperature](const auto& x)
                           LOSSD_LOOP_BODY {
                             using V = LOSSD_LANE_OF(x);
                             return (x[0] - V(base)) * V(cooling);
                           };
    const auto sums =
        row.Sums([=](const auto& x) LOSSD_LOOP_BODY { return Exp(below(x)); },
                 [=](const auto& x) LOSSD_LOOP_BODY { return Weigh(Exp(below(x)), below(x)); });
    return {CanonicalMaximum(picked[0]), picked[1], Canonical(sums[0]), Canonical(sums[1])};
  }

  template <class Tree>
  static LOSSD_INLINE MergedRow<Normalizer> Merge(const HeadLoss& loss, int64_t index,
                                                  BlockSummaries<Summary> blocks) {
    float maximum = -kInfinity;
    for (int64_t b = 0; b < blocks.count; ++b) {
      if (blocks[b].maximum > maximum) maximum = blocks[b].maximum;
    }
    Tree exps;
    Tree moments;
    for (int64_t b = 0; b < blocks.count; ++b) {
      const Summary& block = blocks[b];
      const float below = (block.maximum - maximum) * loss.inverse_temperature;
      const float factor = Exp(below);
      exps.Add(block.exp_sum * factor);
      moments.Add(factor * block.moment + Weigh(block.exp_sum * factor, below));
    }
    const float exp_sum = exps.Total();
    const float mean = moments.Total() / exp_sum;
    const float log_sum = Log(exp_sum);
    const float target = blocks[loss.targets[index] / kBlock].target_logit;
    return {{maximum, Canonical(exp_sum), Canonical(mean)},
            {(target - maximum) * loss.inverse_temperature - log_sum, log_sum - mean}};
  }

  template <class Row>
  static LOSSD_INLINE void Gradient(const HeadLoss& loss, int64_t block, int64_t index,
                                    Normalizer normalizer, RowValues upstream, Row& row) {
    const float target = TargetIn(loss, block, index);
    const float cooling = loss.inverse_temperature;
    const float at_target = upstream[0] * cooling;
    const float of_softmax = at_target / normalizer.exp_sum;
    const float of_spread = upstream[1] * cooling / normalizer.exp_sum;
    row.Write([=](const auto& x) LOSSD_LOOP_BODY {
      using V = LOSSD_LANE_OF(x);
      const V below = (x[0] - V(normalizer.maximum)) * V(cooling);
      const V exp = Exp(below);
      const V drain =
          Fma(Weigh(exp, below - V(normalizer.mean)), V(of_spread), exp * V(of_softmax));
      return Several<V, kInputs>{Select(x.position == V(target), V(at_target), V(0.0F)) - drain};
    });
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_HEAD_LABELS_H_
