// One row of each of a HeadLoss's primitives, by any formula and on any backend.

#ifndef LOSSD_KERNELS_MATH_HEAD_LOSSES_H_
#define LOSSD_KERNELS_MATH_HEAD_LOSSES_H_

#include "kernels/math/head_divergences.h"
#include "kernels/math/head_labels.h"
#include "kernels/math/logits.h"

namespace lossd::kernels {

// Calls `visit` with an instance of the loss's formula.
template <class Visitor>
LOSSD_INLINE void WithFormula(const HeadLoss& loss, Visitor visit) {
  if (loss.formula == HeadFormula::kLogProbs) return visit(HeadLogProbs{});
  if (loss.formula == HeadFormula::kKlDiv) return visit(HeadKlDiv{});
  if (loss.formula == HeadFormula::kMixture) return visit(HeadMixture{});
  if (HasOneMass(loss) || loss.class_weights.data == nullptr)
    return visit(HeadCrossEntropy<false>{});
  return visit(HeadCrossEntropy<true>{});
}

// A Row of shaped logits, whose Write gives the gradient of those that they were made of.
template <class Row, int kHeads>
struct SlopedRow {
  template <class... Terms>
  LOSSD_INLINE auto Maxima(Terms... terms) {
    return row.Maxima(terms...);
  }

  template <class Gradients>
  LOSSD_INLINE void Write(Gradients gradients) {
    row.Write([gradients, first = shapes[0], second = shapes[1]](const auto& x) LOSSD_LOOP_BODY {
      auto results = gradients(x);
      results[0] = results[0] * SlopeOfShape(x[0], first);
      if constexpr (kHeads > 1) results[1] = results[1] * SlopeOfShape(x[1], second);
      return results;
    });
  }

  Row& row;
  const LogitShape* shapes;
};

// A formula of its own, so that plain logits pay nothing for it.
template <class Formula>
struct OfShapedLogits : Formula {
  static constexpr bool kIsShaped = true;
};

template <class Visitor>
LOSSD_INLINE void WithFormula(const SummarizeBlock& args, Visitor visit) {
  WithFormula(args.loss, visit);
}

template <class Visitor>
LOSSD_INLINE void WithFormula(const BlockGradient& args, Visitor visit) {
  if (args.shapes[0].IsPlain() && args.shapes[1].IsPlain()) return WithFormula(args.loss, visit);
  WithFormula(args.loss, [&](auto formula) { visit(OfShapedLogits<decltype(formula)>{}); });
}

// A row of a block's logits, for a SummarizeBlock or a BlockGradient.
template <class Formula, class Args>
LOSSD_INLINE RowOperands LogitsOf(const Args& args, int64_t index) {
  const int64_t width = BlockWidth(args.loss, args.block);
  RowOperands row = {.width = width, .start = index * width};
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
  Row row(LogitsOf<Formula>(args, index), extras...);
  const auto summary = Formula::Summarize(args.loss, args.block, index, row);
  if (stores) reinterpret_cast<typename Formula::Summary*>(args.summaries)[index] = summary;
}

template <class Formula>
inline constexpr int kValuesOf = SizesOf(Formula::kFormula).values;

template <class Formula, class Row, class... Extras>
LOSSD_INLINE void RunRow(const BlockGradient& args, int64_t index, bool /*stores*/ = true,
                         const Extras&... extras) {
  RowOperands operands = LogitsOf<Formula>(args, index);
  LOSSD_UNROLL
  for (int n = 0; n < Formula::kHeads; ++n)
    operands.gradients[n] = {args.wanted[n] ? args.logits[n] : nullptr};
  Row row(operands, extras...);
  const int64_t place = PlaceOf(args.loss, index);
  const auto normalizer =
      reinterpret_cast<const typename Formula::Normalizer*>(args.normalizers)[place];
  RowValues upstream = {};
  LOSSD_UNROLL
  for (int n = 0; n < kValuesOf<Formula>; ++n)
    upstream[n] = Load(args.upstream, place * kValuesOf<Formula> + n);
  if constexpr (requires { Formula::kIsShaped; }) {
    SlopedRow<Row, Formula::kHeads> sloped = {row, args.shapes};
    Formula::Gradient(args.loss, args.block, index, normalizer, upstream, sloped);
  } else {
    Formula::Gradient(args.loss, args.block, index, normalizer, upstream, row);
  }
}

// Returns whether the row is correct.
template <class Formula, class Tree>
LOSSD_INLINE bool MergeRow(const MergeBlocks& args, int64_t index, bool stores = true) {
  using Summary = typename Formula::Summary;
  using Normalizer = typename Formula::Normalizer;
  static_assert(sizeof(Summary) == SizesOf(Formula::kFormula).summary * sizeof(float));
  static_assert(sizeof(Normalizer) == SizesOf(Formula::kFormula).normalizer * sizeof(float));
  const auto* const summaries = reinterpret_cast<const Summary*>(args.summaries);
  const int64_t blocks = CeilDiv(args.loss.classes, kBlock);
  MergedRow<Normalizer> merged;
  if (blocks > 0)
    merged = Formula::template Merge<Tree>(args.loss, index,
                                           {summaries + index, args.loss.rows, blocks});
  if (!stores) return false;
  const int64_t place = PlaceOf(args.loss, index);
  reinterpret_cast<Normalizer*>(args.normalizers)[place] = merged.normalizer;
  LOSSD_UNROLL
  for (int n = 0; n < kValuesOf<Formula>; ++n) {
    if (args.losses != nullptr)
      args.losses[place * kValuesOf<Formula> + n] = Canonical(merged.values[n]);
  }
  if (args.predictions != nullptr) args.predictions[place] = merged.prediction;
  return merged.is_correct;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_HEAD_LOSSES_H_
