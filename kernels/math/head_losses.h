// A formula for each HeadLoss, written once over the `Row` of kernels/math/row.h. Each has:
//
//   Summarize  The Summary of a row's classes in one block.
//   Merge      The row's loss and Normalizer, from the summaries of all its blocks.
//   Gradient   Writes the gradient of a row's logits in one block, from the Normalizer.
//
// `Tree` is the backend's PairTree.

#ifndef LOSSD_KERNELS_MATH_HEAD_LOSSES_H_
#define LOSSD_KERNELS_MATH_HEAD_LOSSES_H_

#include "kernels/head_primitives.h"
#include "kernels/math/cross_entropy.h"
#include "kernels/math/elements.h"
#include "kernels/math/elementwise_losses.h"
#include "kernels/math/row.h"

namespace lossd::kernels {

LOSSD_INLINE int64_t BlockWidth(const HeadLoss& loss, int64_t block) {
  return Least(kBlock, loss.classes - block * kBlock);
}

LOSSD_INLINE bool Counts(const HeadLoss& loss, int64_t index) {
  return loss.classes > 0 && (loss.targets == nullptr || loss.targets[index] != loss.ignore_index);
}

// Backends disagree on the sign of a zero maximum. With -0, no `x - maximum` is -0.
LOSSD_INLINE float CanonicalMaximum(float maximum) { return maximum == 0.0F ? -0.0F : maximum; }

// One row's summaries.
template <class Summary>
struct BlockSummaries {
  LOSSD_INLINE const Summary& operator[](int64_t block) const { return first[block * stride]; }

  const Summary* first;
  int64_t stride;
  int64_t count;
};

template <class Normalizer>
struct MergedRow {
  Normalizer normalizer = {};
  float loss = 0.0F;
  int64_t prediction = 0;
  bool is_correct = false;
};

// The formula of kernels/math/cross_entropy.h. If every class has a mass that depends on its
// weight, the weights are a second input.
template <bool kReadsWeights>
struct HeadCrossEntropy {
  static constexpr HeadFormula kFormula = HeadFormula::kCrossEntropy;
  static constexpr int kHeads = 1;
  static constexpr int kInputs = kReadsWeights ? 2 : 1;
  static constexpr bool kPredicts = true;  // For ignored rows too.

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

  // The target's position in a block, or -1.
  static LOSSD_INLINE float TargetIn(const HeadLoss& loss, int64_t block, int64_t index) {
    const int64_t target = loss.targets[index];
    return target >= 0 && target / kBlock == block ? SmallToFloat(target % kBlock) : -1.0F;
  }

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
    if (!Counts(loss, index)) return summary;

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
    if (!Counts(loss, index)) return merged;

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
    merged.loss =
        HasOneMass(loss)
            ? Weigh(mass, Surprise(blocks[target / kBlock].target_logit, maximum, log_sum))
            : SpreadLoss(mass, log_sum, shortfalls.Total());
    merged.is_correct = merged.prediction == target && IsNumber(exp_sum);
    return merged;
  }

  template <class Row>
  static LOSSD_INLINE void Gradient(const HeadLoss& loss, int64_t block, int64_t index,
                                    Normalizer normalizer, float upstream, Row& row) {
    const float target = TargetIn(loss, block, index);
    const float maximum = MaximumOf(row);
    const float base = BaseOf(maximum);
    const float scale = BlockFactor(maximum, normalizer.maximum) *
                        SoftmaxScale(upstream, normalizer.mass, normalizer.exp_sum);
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

// KL(teacher || student) of the softmaxes of the student's logits and the teacher's. With a and b
// their distances below their maxima, over the temperature, and A and B the sums of their exps:
//
//   excess = sum of Exp(b) * (b - a)
//   loss   = excess / B + Log(A / B)
//
// A block measures from its own maxima. If those have the distances a' and b' in the row, its share
// of the row's excess is Exp(b') * (its excess) + (its B) * Exp(b') * (b' - a').
//
// Equal logits give exactly 0, and so do their gradients.
struct HeadKlDiv {
  static constexpr HeadFormula kFormula = HeadFormula::kKlDiv;
  static constexpr int kHeads = 2;
  static constexpr int kInputs = 2;
  static constexpr bool kPredicts = false;

  using Pair = Several<float, 2>;  // The student's, and the teacher's.

  struct Summary {
    Pair maxima;
    Pair exp_sums;
    float excess;
  };

  using Normalizer = Summary;  // Of the whole row.

  template <class X>
  static LOSSD_INLINE auto Below(const X& x, Pair maxima, float cooling) {
    using V = typename X::Lane;
    return Several<V, 2>{(x[0] - V(maxima[0])) * V(cooling), (x[1] - V(maxima[1])) * V(cooling)};
  }

  template <class V>
  static LOSSD_INLINE V Excess(const Several<V, 2>& below) {
    return KlDivLogTarget::Evaluate(below[0], below[1], V(0.0F), V(0.0F)).loss;
  }

  template <class Row>
  static LOSSD_INLINE Summary Summarize(const HeadLoss& loss, int64_t /*block*/, int64_t /*index*/,
                                        Row& row) {
    const Pair maxima = row.Maxima([](const auto& x) LOSSD_LOOP_BODY { return x[0]; },
                                   [](const auto& x) LOSSD_LOOP_BODY { return x[1]; });
    const Pair bases = {BaseOf(maxima[0]), BaseOf(maxima[1])};
    const float cooling = loss.inverse_temperature;
    const auto sums =
        row.Sums([=](const auto& x) LOSSD_LOOP_BODY { return Exp(Below(x, bases, cooling)[0]); },
                 [=](const auto& x) LOSSD_LOOP_BODY { return Exp(Below(x, bases, cooling)[1]); },
                 [=](const auto& x) LOSSD_LOOP_BODY { return Excess(Below(x, bases, cooling)); });
    return {{CanonicalMaximum(maxima[0]), CanonicalMaximum(maxima[1])},
            {Canonical(sums[0]), Canonical(sums[1])},
            Canonical(sums[2])};
  }

  template <class Tree>
  static LOSSD_INLINE MergedRow<Normalizer> Merge(const HeadLoss& loss, int64_t index,
                                                  BlockSummaries<Summary> blocks) {
    if (!Counts(loss, index)) return {};
    Pair maxima = {-kInfinity, -kInfinity};
    for (int64_t b = 0; b < blocks.count; ++b) {
      if (blocks[b].maxima[0] > maxima[0]) maxima[0] = blocks[b].maxima[0];
      if (blocks[b].maxima[1] > maxima[1]) maxima[1] = blocks[b].maxima[1];
    }
    Tree students;
    Tree teachers;
    Tree excesses;
    for (int64_t b = 0; b < blocks.count; ++b) {
      const Summary& block = blocks[b];
      const Pair below = Below(block.maxima, maxima, loss.inverse_temperature);
      const float factor = Exp(below[1]);
      students.Add(block.exp_sums[0] * Exp(below[0]));
      teachers.Add(block.exp_sums[1] * factor);
      // A finite distance has mass even where Exp flushes it, so an infinite excess stays infinite.
      const bool stays = block.excess == kInfinity && below[1] > -kInfinity;
      excesses.Add((stays ? kInfinity : Weigh(factor, block.excess)) +
                   block.exp_sums[1] * Excess(below));
    }
    const Normalizer row = {maxima,
                            {Canonical(students.Total()), Canonical(teachers.Total())},
                            Canonical(excesses.Total())};
    const float divergence = row.excess / row.exp_sums[1] + Log(row.exp_sums[0] / row.exp_sums[1]);
    return {row, divergence < 0.0F ? 0.0F : divergence};  // Rounding can take it below 0.
  }

  template <class Row>
  static LOSSD_INLINE void Gradient(const HeadLoss& loss, int64_t /*block*/, int64_t /*index*/,
                                    Normalizer normalizer, float upstream, Row& row) {
    const float cooling = loss.inverse_temperature;
    const float mean_excess = normalizer.excess / normalizer.exp_sums[1];
    const float student_scale = upstream * cooling / normalizer.exp_sums[0];
    const float teacher_scale = upstream * cooling / normalizer.exp_sums[1];
    row.Write([=](const auto& x) LOSSD_LOOP_BODY {
      using V = LOSSD_LANE_OF(x);
      const auto below = Below(x, normalizer.maxima, cooling);
      const V teacher = Exp(below[1]);
      return Several<V, kInputs>{
          Exp(below[0]) * V(student_scale) - teacher * V(teacher_scale),
          (Excess(below) - Weigh(teacher, V(mean_excess))) * V(teacher_scale)};
    });
  }
};

// Calls `visit` with an instance of the loss's formula.
template <class Visitor>
LOSSD_INLINE void WithFormula(const HeadLoss& loss, Visitor visit) {
  if (loss.formula == HeadFormula::kKlDiv) return visit(HeadKlDiv{});
  if (HasOneMass(loss) || loss.class_weights.data == nullptr)
    return visit(HeadCrossEntropy<false>{});
  return visit(HeadCrossEntropy<true>{});
}

// A row of a block's logits, for a SummarizeBlock or a BlockGradient.
template <class Formula, class Args>
LOSSD_INLINE RowOperands LogitsOf(const Args& args, int64_t index) {
  const int64_t width = BlockWidth(args.loss, args.block);
  RowOperands row = {.width = width, .start = index * width, .is_read = Counts(args.loss, index)};
  LOSSD_UNROLL
  for (int n = 0; n < Formula::kInputs; ++n) {
    const bool is_head = n < Formula::kHeads;
    row.inputs[n] = is_head ? FloatsIn{args.logits[n]} : args.loss.class_weights;
    row.input_starts[n] = is_head ? row.start : args.block * kBlock;
  }
  return row;
}

// The rest do one row of each primitive. Where several threads share the row, all call them, and
// `stores` is true for one. `extras` go to the Row's constructor.

template <class Formula, class Row, class... Extras>
LOSSD_INLINE void RunRow(const SummarizeBlock& args, int64_t index, bool stores = true,
                         const Extras&... extras) {
  using Summary = typename Formula::Summary;
  RowOperands operands = LogitsOf<Formula>(args, index);
  operands.is_read |= Formula::kPredicts;
  Row row(operands, extras...);
  Summary summary = {};
  if (operands.is_read) summary = Formula::Summarize(args.loss, args.block, index, row);
  if (stores) reinterpret_cast<Summary*>(args.summaries)[index] = summary;
}

template <class Formula, class Row, class... Extras>
LOSSD_INLINE void RunRow(const BlockGradient& args, int64_t index, bool /*stores*/ = true,
                         const Extras&... extras) {
  RowOperands operands = LogitsOf<Formula>(args, index);
  LOSSD_UNROLL
  for (int n = 0; n < Formula::kHeads; ++n)
    operands.gradients[n] = {args.wanted[n] ? args.logits[n] : nullptr};
  Row row(operands, extras...);
  if (!operands.is_read) return row.Clear();
  const auto* const normalizers =
      reinterpret_cast<const typename Formula::Normalizer*>(args.normalizers);
  Formula::Gradient(args.loss, args.block, index, normalizers[index], Load(args.upstream, index),
                    row);
}

// Returns whether the row is correct.
template <class Formula, class Tree>
LOSSD_INLINE bool MergeRow(const MergeBlocks& args, int64_t index, bool stores = true) {
  using Summary = typename Formula::Summary;
  using Normalizer = typename Formula::Normalizer;
  const auto* const summaries = reinterpret_cast<const Summary*>(args.summaries);
  const int64_t blocks = CeilDiv(args.loss.classes, kBlock);
  const MergedRow<Normalizer> merged = Formula::template Merge<Tree>(
      args.loss, index, {blocks > 0 ? summaries + index : nullptr, args.loss.rows, blocks});
  if (!stores) return false;
  reinterpret_cast<Normalizer*>(args.normalizers)[index] = merged.normalizer;
  if (args.losses != nullptr) args.losses[index] = Canonical(merged.loss);
  if (Formula::kPredicts && args.predictions != nullptr)
    args.predictions[index] = merged.prediction;
  return merged.is_correct;
}

template <class Formula>
inline constexpr bool kHasTheStatedSizes =
    sizeof(typename Formula::Summary) == SummaryFloats(Formula::kFormula) * sizeof(float) &&
    sizeof(typename Formula::Normalizer) == NormalizerFloats(Formula::kFormula) * sizeof(float);
static_assert(kHasTheStatedSizes<HeadCrossEntropy<false>> && kHasTheStatedSizes<HeadKlDiv>);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_HEAD_LOSSES_H_
