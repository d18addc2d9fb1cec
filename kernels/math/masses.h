// What zero probability and zero weight mean, for every loss.

#ifndef LOSSD_KERNELS_MATH_MASSES_H_
#define LOSSD_KERNELS_MATH_MASSES_H_

#include "kernels/math/lane.h"

namespace lossd::kernels {

// mass * value, where no mass gives 0 even against an infinity. A NaN still propagates.
template <class V>
LOSSD_INLINE V Weigh(V mass, V value) {
  return Select(Both(mass == V(0.0F), IsNumber(value)), V(0.0F), mass * value);
}

// total / denominator, where a mean over nothing is 0. A NaN still propagates.
LOSSD_INLINE float MeanOf(float total, float denominator) {
  return denominator == 0.0F && IsNumber(total) ? 0.0F : total / denominator;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_MASSES_H_
