// A formula for each RowLoss, written once over the `Row` of kernels/math/row.h.

#ifndef LOSSD_KERNELS_MATH_ROW_LOSSES_H_
#define LOSSD_KERNELS_MATH_ROW_LOSSES_H_

#include "kernels/math/elements.h"
#include "kernels/math/masses.h"
#include "kernels/math/row.h"

namespace lossd::kernels {

LOSSD_INLINE RowOperands OperandsOf(const RowLoss& args, int64_t index) {
  RowOperands row = {.width = args.width, .start = index * args.width};
  LOSSD_UNROLL
  for (int n = 0; n < RowLoss::kMostInputs; ++n) {
    row.inputs[n] = args.inputs[n];
    row.input_starts[n] = row.start;
    row.gradients[n] = args.gradients[n];
  }
  if (args.pairs_of != 0) {
    row.input_starts[0] = index / args.pairs_of * args.width;
    row.input_starts[1] = row.input_starts[2] = index % args.pairs_of * args.width;
  }
  return row;
}

// max(0, margin + |anchor - positive| - |anchor - negative|). With `swap`, the positive stands in
// for the anchor in the last term if it is nearer. Ties share the gradient, as in PyTorch.
struct Triplet {
  static constexpr int kInputs = 3;

  // Anchor to positive, anchor to negative, and positive to negative.
  using Sides = Several<float, 3>;

  struct Measures {
    Sides distances;
    Sides divisors;  // Of a gap, or of its sign, for its slope. Infinite where there is no slope.
  };

  template <class X>
  static LOSSD_INLINE auto Gap(const X& x, int side, float epsilon) {
    return (x[side / 2] - x[side == 0 ? 1 : 2]) + typename X::Lane(epsilon);
  }

  // Calls reduce(term, term, term), with size(gap, side) of each side as its term.
  template <class Reduce, class Size>
  static LOSSD_INLINE Sides OverSides(float epsilon, Reduce reduce, Size size) {
    return reduce([=](const auto& x) LOSSD_LOOP_BODY { return size(Gap(x, 0, epsilon), 0); },
                  [=](const auto& x) LOSSD_LOOP_BODY { return size(Gap(x, 1, epsilon), 1); },
                  [=](const auto& x) LOSSD_LOOP_BODY { return size(Gap(x, 2, epsilon), 2); });
  }

  template <class Row>
  static LOSSD_INLINE Measures Measure(const TripletOptions& options, Row& row) {
    const Norm norm = options.norm;
    Sides largest = {};
    if (norm == Norm::kInfinity) {
      largest = OverSides(
          options.epsilon, [&](auto... terms) LOSSD_LOOP_BODY { return row.Maxima(terms...); },
          [](auto gap, int) LOSSD_LOOP_BODY { return Abs(gap); });
    }
    const Sides sums = OverSides(
        options.epsilon, [&](auto... terms) LOSSD_LOOP_BODY { return row.Sums(terms...); },
        [=](auto gap, int side) LOSSD_LOOP_BODY {
          using V = decltype(gap);
          if (norm != Norm::kInfinity) return norm == Norm::kTwo ? gap * gap : Abs(gap);
          // Counts the ties, and brings back a NaN that the maximum passed over.
          return Select(Abs(gap) == V(largest[side]), V(1.0F), Select(IsNumber(gap), V(0.0F), gap));
        });
    Measures measures = {sums, {1.0F, 1.0F, 1.0F}};
    LOSSD_UNROLL
    for (int side = 0; side < 3; ++side) {
      const float sum = sums[side];
      if (norm == Norm::kTwo) {
        const bool clamped = sum <= options.least_square;
        measures.distances[side] = Sqrt(clamped ? options.least_square : sum);
        measures.divisors[side] = clamped ? kInfinity : measures.distances[side];
      } else if (norm == Norm::kInfinity) {
        measures.distances[side] = sum > 0.0F ? largest[side] : sum;
        measures.divisors[side] = sum;
      }
    }
    return measures;
  }

  template <class Row>
  static LOSSD_INLINE float Evaluate(const RowLoss& args, Row& row, float upstream) {
    const TripletOptions options = args.triplet;
    const Measures measures = Measure(options, row);
    const Sides& distances = measures.distances;
    float swapped = 0.0F;  // The share of the negative's distance that is from the positive.
    if (options.swap && !(distances[1] < distances[2]))
      swapped = distances[1] == distances[2] ? 0.5F : 1.0F;
    const float excess =
        (options.margin + distances[0]) - (swapped > 0.0F ? distances[2] : distances[1]);
    const float pull = IsNumber(excess) ? (excess >= 0.0F ? upstream : 0.0F) : excess;
    const Sides forces = {pull, pull * (1.0F - swapped), pull * swapped};
    const Sides scales = {forces[0] / measures.divisors[0], forces[1] / measures.divisors[1],
                          forces[2] / measures.divisors[2]};
    row.Write([=](const auto& x) LOSSD_LOOP_BODY {
      using V = LOSSD_LANE_OF(x);
      const auto slope = [&](int side) LOSSD_LOOP_BODY {
        V gap = Gap(x, side, options.epsilon);
        if (options.norm == Norm::kInfinity)
          gap = Select(Abs(gap) == V(distances[side]), gap, V(0.0F));
        return Weigh(V(scales[side]), options.norm == Norm::kTwo ? gap : Sign(gap));
      };
      return Several<V, kInputs>{slope(0) - slope(1), (V(0.0F) - slope(0)) - slope(2),
                                 slope(1) + slope(2)};
    });
    return excess < 0.0F ? 0.0F : excess;
  }
};

// It has no gradient.
struct SquaredDistance {
  static constexpr int kInputs = 2;

  template <class Row>
  static LOSSD_INLINE float Evaluate(const RowLoss& /*args*/, Row& row, float /*upstream*/) {
    return row.Sums([](const auto& x) LOSSD_LOOP_BODY { return (x[0] - x[1]) * (x[0] - x[1]); })[0];
  }
};

// It has no gradient.
struct SquaredLength {
  static constexpr int kInputs = 1;

  template <class Row>
  static LOSSD_INLINE float Evaluate(const RowLoss& /*args*/, Row& row, float /*upstream*/) {
    return row.Sums([](const auto& x) LOSSD_LOOP_BODY { return x[0] * x[0]; })[0];
  }
};

// What torch.nn.functional.normalize divides a row by, at least.
inline constexpr float kLeastLength = 1e-12F;

// In place of a gradient, it writes the row over its length.
struct Unit {
  static constexpr int kInputs = 1;

  template <class Row>
  static LOSSD_INLINE float Evaluate(const RowLoss& args, Row& row, float upstream) {
    const float length = Sqrt(SquaredLength::Evaluate(args, row, upstream));
    const float inverse = 1.0F / (length < kLeastLength ? kLeastLength : length);
    row.Write([=](const auto& x) LOSSD_LOOP_BODY {
      using V = LOSSD_LANE_OF(x);
      return Several<V, kInputs>{x[0] * V(inverse)};
    });
    return length;
  }
};

// Takes the gradient of a Unit, and the row that it was made of. It writes that row's gradient.
struct ThroughUnit {
  static constexpr int kInputs = 2;

  template <class Row>
  static LOSSD_INLINE float Evaluate(const RowLoss& /*args*/, Row& row, float /*upstream*/) {
    const auto sums = row.Sums([](const auto& x) LOSSD_LOOP_BODY { return x[1] * x[1]; },
                               [](const auto& x) LOSSD_LOOP_BODY { return x[0] * x[1]; });
    const float length = Sqrt(sums[0]);
    const bool is_short = length < kLeastLength;
    const float along = is_short ? 0.0F : 0.0F - sums[1] / sums[0];
    const float inverse = 1.0F / (is_short ? kLeastLength : length);
    row.Write([=](const auto& x) LOSSD_LOOP_BODY {
      using V = LOSSD_LANE_OF(x);
      return Several<V, kInputs>{Fma(x[1], V(along), x[0]) * V(inverse)};
    });
    return length;
  }
};

// Returns the loss of the row at `index`, and writes its gradients.
template <class Formula, class Row>
LOSSD_INLINE float EvaluateRow(const RowLoss& args, int64_t index, Row& row) {
  return Canonical(Formula::Evaluate(args, row, Load(args.upstream, index)));
}

// Calls `visit` with an instance of the named formula.
template <class Visitor>
LOSSD_INLINE void WithFormula(RowFormula formula, Visitor visit) {
  switch (formula) {
    case RowFormula::kTriplet:
      return visit(Triplet{});
    case RowFormula::kSquaredDistance:
      return visit(SquaredDistance{});
    case RowFormula::kSquaredLength:
      return visit(SquaredLength{});
    case RowFormula::kUnit:
      return visit(Unit{});
    case RowFormula::kThroughUnit:
      return visit(ThroughUnit{});
  }
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_ROW_LOSSES_H_
