// A formula for each elementwise loss. `Refuses` says which targets are errors.

#ifndef LOSSD_KERNELS_MATH_ELEMENTWISE_LOSSES_H_
#define LOSSD_KERNELS_MATH_ELEMENTWISE_LOSSES_H_

#include "kernels/math/exp_log.h"
#include "kernels/math/masses.h"
#include "kernels/primitives.h"

namespace lossd::kernels {

template <class V>
struct LossTerms {
  V loss;
  V grad_input;
  V grad_target;
};

// Of terms for an upstream of 1. No weight gives zeros, even against an infinity, and so it comes
// before the upstream, which is 0 in a mean over no weight.
template <class V>
LOSSD_INLINE LossTerms<V> Weighted(const LossTerms<V>& terms, V weight, V upstream) {
  return {Weigh(weight, terms.loss), Weigh(weight, terms.grad_input) * upstream,
          Weigh(weight, terms.grad_target) * upstream};
}

struct TakesAnyTarget {
  template <class V>
  static LOSSD_INLINE auto Refuses(V target) {
    return target < V(-kInfinity);  // Never.
  }
};

// target * (log target - input).
struct KlDiv {
  template <class V>
  static LOSSD_INLINE auto Refuses(V target) {
    return target < V(0.0F);
  }

  template <class V>
  static LOSSD_INLINE LossTerms<V> Evaluate(V input, V target, V upstream, V /*parameter*/) {
    const V zero = 0.0F;
    // A zero target has a gap of 0, whatever number the input is.
    const auto massless = Both(target == zero, IsNumber(input));
    const V gap = Select(massless, zero, Log(target) - input);
    return {target * gap, zero - target * upstream,
            Select(massless, zero, (gap + V(1.0F)) * upstream)};
  }
};

// exp(target) * (target - input).
struct KlDivLogTarget : TakesAnyTarget {
  template <class V>
  static LOSSD_INLINE LossTerms<V> Evaluate(V input, V target, V upstream, V /*parameter*/) {
    return WithProbability(input, target, Exp(target), upstream);
  }

  // For a caller that has Exp(target) already.
  template <class V>
  static LOSSD_INLINE LossTerms<V> WithProbability(V input, V target, V probability, V upstream) {
    const V zero = 0.0F;
    const V gap = Select(Both(target == V(-kInfinity), IsNumber(input)), zero, target - input);
    // A finite target has mass even where Exp flushes it, so an infinite gap stays infinite.
    const V mass = Select(gap * zero == zero, probability, V(1.0F));
    return {mass * gap, zero - probability * upstream, mass * (gap + V(1.0F)) * upstream};
  }
};

// (1 - target) * softplus(input) + positive_weight * target * softplus(-input).
struct BinaryCrossEntropy {
  // Resized or smoothed masks overshoot a little.
  template <class V>
  static LOSSD_INLINE auto Refuses(V target) {
    return Both(Not(Both(V(-0.01F) <= target, target <= V(1.01F))), IsNumber(target));
  }

  template <class V>
  static LOSSD_INLINE LossTerms<V> Evaluate(V input, V target, V upstream, V positive_weight) {
    const V zero = 0.0F;
    const V one = 1.0F;
    const V odds = Exp(zero - Abs(input));
    const V sum = one + odds;
    const V likelier = one / sum;
    const V rarer = odds * likelier;
    // log(1 + odds), with what the sum rounded off put back.
    const V tail = Fma(odds - (sum - one), likelier, Log(sum));
    const auto is_positive = input > zero;
    const V above = Select(is_positive, input, zero);
    const V below = Select(is_positive, zero, zero - input);
    const V negative_mass = one - target;
    const V positive_mass = positive_weight * target;
    return {Weigh(negative_mass, above + tail) + Weigh(positive_mass, below + tail),
            (negative_mass * Select(is_positive, likelier, rarer) -
             positive_mass * Select(is_positive, rarer, likelier)) *
                upstream,
            Fma(positive_weight - one, tail, Weigh(positive_weight, below) - above) * upstream};
  }
};

// The terms of a loss of input - target alone.
template <class V>
LOSSD_INLINE LossTerms<V> OfDifference(V loss, V slope, V upstream) {
  return {loss, slope * upstream, V(0.0F) - slope * upstream};
}

struct SquaredError : TakesAnyTarget {
  template <class V>
  static LOSSD_INLINE LossTerms<V> Evaluate(V input, V target, V upstream, V /*parameter*/) {
    const V error = input - target;
    return OfDifference(error * error, error + error, upstream);
  }
};

struct AbsoluteError : TakesAnyTarget {
  template <class V>
  static LOSSD_INLINE LossTerms<V> Evaluate(V input, V target, V upstream, V /*parameter*/) {
    return OfDifference(Abs(input - target), Sign(input - target), upstream);
  }
};

// Half the squared error up to `delta`, and straight on from there.
struct Huber : TakesAnyTarget {
  template <class V>
  static LOSSD_INLINE LossTerms<V> Evaluate(V input, V target, V upstream, V delta) {
    const V error = input - target;
    const V slope = Select(Abs(error) > delta, Sign(error) * delta, error);
    return OfDifference(slope * Fma(slope, V(-0.5F), error), slope, upstream);
  }
};

// Calls `visit` with an instance of the named formula.
template <class Visitor>
LOSSD_INLINE void WithFormula(Formula formula, Visitor visit) {
  switch (formula) {
    case Formula::kKlDiv:
      return visit(KlDiv{});
    case Formula::kKlDivLogTarget:
      return visit(KlDivLogTarget{});
    case Formula::kBinaryCrossEntropy:
      return visit(BinaryCrossEntropy{});
    case Formula::kSquaredError:
      return visit(SquaredError{});
    case Formula::kAbsoluteError:
      return visit(AbsoluteError{});
    case Formula::kHuber:
      return visit(Huber{});
  }
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_ELEMENTWISE_LOSSES_H_
