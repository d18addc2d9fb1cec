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

// target * (log target - input).
struct KlDiv {
  template <class V>
  static LOSSD_INLINE auto Refuses(V target) {
    return target < V(0.0F);
  }

  template <class V>
  static LOSSD_INLINE LossTerms<V> Evaluate(V input, V target, V upstream) {
    const V zero = 0.0F;
    // A zero target has a gap of 0, whatever number the input is.
    const auto massless = Both(target == zero, IsNumber(input));
    const V gap = Select(massless, zero, Log(target) - input);
    return {target * gap, zero - target * upstream,
            Select(massless, zero, (gap + V(1.0F)) * upstream)};
  }
};

// exp(target) * (target - input).
struct KlDivLogTarget {
  template <class V>
  static LOSSD_INLINE auto Refuses(V target) {
    return target < V(-kInfinity);  // Never.
  }

  template <class V>
  static LOSSD_INLINE LossTerms<V> Evaluate(V input, V target, V upstream) {
    const V zero = 0.0F;
    const V gap = Select(Both(target == V(-kInfinity), IsNumber(input)), zero, target - input);
    const V probability = Exp(target);
    // A finite target has mass even where Exp flushes it, so an infinite gap stays infinite.
    const V mass = Select(gap * zero == zero, probability, V(1.0F));
    return {mass * gap, zero - probability * upstream, mass * (gap + V(1.0F)) * upstream};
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
  }
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_ELEMENTWISE_LOSSES_H_
