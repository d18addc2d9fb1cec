// The formulas of two heads, a student and a teacher.

#ifndef LOSSD_KERNELS_MATH_HEAD_DIVERGENCES_H_
#define LOSSD_KERNELS_MATH_HEAD_DIVERGENCES_H_

#include "kernels/math/cross_entropy.h"
#include "kernels/math/elementwise_losses.h"
#include "kernels/math/head_formula.h"

namespace lossd::kernels {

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
  static LOSSD_INLINE MergedRow<Normalizer> Merge(const HeadLoss& loss, int64_t /*index*/,
                                                  BlockSummaries<Summary> blocks) {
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
    return {row, {divergence < 0.0F ? 0.0F : divergence}};  // Rounding can take it below 0.
  }

  template <class Row>
  static LOSSD_INLINE void Gradient(const HeadLoss& loss, int64_t /*block*/, int64_t /*index*/,
                                    Normalizer normalizer, RowValues upstream, Row& row) {
    const float cooling = loss.inverse_temperature;
    const float mean_excess = normalizer.excess / normalizer.exp_sums[1];
    const float student_scale = upstream[0] * cooling / normalizer.exp_sums[0];
    const float teacher_scale = upstream[0] * cooling / normalizer.exp_sums[1];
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

// With q and p the student's and the teacher's softmax, s and t their shares, and M = s q + t p:
//
//   loss = s KL(q || M) + t KL(p || M)
//
// It needs the softmaxes, so its pass over the blocks follows one of HeadKlDiv. Equal logits give
// exactly 0, and so do their gradients.
struct HeadMixture {
  static constexpr HeadFormula kFormula = HeadFormula::kMixture;
  static constexpr int kHeads = 2;
  static constexpr int kInputs = 2;

  using Pair = HeadKlDiv::Pair;
  using Summary = Pair;  // The block's part of each side's divergence from M.

  struct Normalizer {
    Pair maxima;
    Pair log_sums;
    Pair divergences;
  };

  template <class V>
  struct Sides {
    Several<V, 2> probabilities;
    Several<V, 2> log_ratios;  // To M.
  };

  static LOSSD_INLINE Normalizer SoftmaxesOf(const HeadLoss& loss, int64_t index) {
    const auto& found = reinterpret_cast<const HeadKlDiv::Normalizer*>(loss.softmaxes)[index];
    return {found.maxima, {Canonical(Log(found.exp_sums[0])), Canonical(Log(found.exp_sums[1]))}};
  }

  // It measures from the more probable side, so that nothing overflows.
  struct Comparer {
    template <class X>
    LOSSD_INLINE auto operator()(const X& x) const {
      using V = typename X::Lane;
      const auto below = HeadKlDiv::Below(x, row.maxima, cooling);
      const V student = below[0] - V(row.log_sums[0]);
      const V teacher = below[1] - V(row.log_sums[1]);
      const auto leads = student > teacher;
      const V gap = Select(student == teacher, V(0.0F), V(0.0F) - Abs(student - teacher));
      const V ratio = Exp(gap);
      const V mixed = Fma(Select(leads, V(shares[1]), V(shares[0])), ratio,
                          Select(leads, V(shares[0]), V(shares[1])));
      const V of_larger = Select(gap == V(0.0F), V(0.0F), V(0.0F) - Log(mixed));
      const V of_smaller = of_larger + gap;
      const V larger = Exp(Select(leads, student, teacher));
      const V smaller = larger * ratio;
      return Sides<V>{{Select(leads, larger, smaller), Select(leads, smaller, larger)},
                      {Select(leads, of_larger, of_smaller), Select(leads, of_smaller, of_larger)}};
    }

    Normalizer row;
    Pair shares;
    float cooling;
  };

  static LOSSD_INLINE Comparer ComparerOf(const HeadLoss& loss, const Normalizer& row) {
    return {row, {loss.student_share, loss.teacher_share}, loss.inverse_temperature};
  }

  template <class Row>
  static LOSSD_INLINE Summary Summarize(const HeadLoss& loss, int64_t /*block*/, int64_t index,
                                        Row& row) {
    const Comparer compare = ComparerOf(loss, SoftmaxesOf(loss, index));
    const auto term = [=](const auto& x, int side) LOSSD_LOOP_BODY {
      const auto sides = compare(x);
      return Weigh(sides.probabilities[side], sides.log_ratios[side]);
    };
    const Pair sums = row.Sums([=](const auto& x) LOSSD_LOOP_BODY { return term(x, 0); },
                               [=](const auto& x) LOSSD_LOOP_BODY { return term(x, 1); });
    return {Canonical(sums[0]), Canonical(sums[1])};
  }

  template <class Tree>
  static LOSSD_INLINE MergedRow<Normalizer> Merge(const HeadLoss& loss, int64_t index,
                                                  BlockSummaries<Summary> blocks) {
    Tree students;
    Tree teachers;
    for (int64_t b = 0; b < blocks.count; ++b) {
      students.Add(blocks[b][0]);
      teachers.Add(blocks[b][1]);
    }
    Normalizer row = SoftmaxesOf(loss, index);
    row.divergences = {Canonical(students.Total()), Canonical(teachers.Total())};
    const float total =
        Fma(loss.student_share, row.divergences[0], loss.teacher_share * row.divergences[1]);
    return {row, {total < 0.0F ? 0.0F : total}};
  }

  template <class Row>
  static LOSSD_INLINE void Gradient(const HeadLoss& loss, int64_t /*block*/, int64_t /*index*/,
                                    Normalizer normalizer, RowValues upstream, Row& row) {
    const Comparer compare = ComparerOf(loss, normalizer);
    const float scale = upstream[0] * loss.inverse_temperature;
    row.Write([=](const auto& x) LOSSD_LOOP_BODY {
      using V = LOSSD_LANE_OF(x);
      const auto sides = compare(x);
      const auto of = [&](int side) LOSSD_LOOP_BODY {
        const V above_mean = sides.log_ratios[side] - V(normalizer.divergences[side]);
        return Weigh(sides.probabilities[side], above_mean) * V(compare.shares[side] * scale);
      };
      return Several<V, kInputs>{of(0), of(1)};
    });
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_HEAD_DIVERGENCES_H_
