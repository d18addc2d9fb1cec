// What formulas over whole rows are written in. Each backend has a `Row`, made from RowOperands:
//
//   Sums(terms...)    The row sum of each term.
//   Maxima(terms...)  The largest value of each term that is not NaN, or -inf. A zero has any sign.
//   Write(gradients)  Stores gradients(x) for each element, after it has read that element's x.
//
// A term takes x, the Elements at one position, in a lane type of the backend's choosing.

#ifndef LOSSD_KERNELS_MATH_ROW_H_
#define LOSSD_KERNELS_MATH_ROW_H_

#include <type_traits>

#include "kernels/math/lane.h"
#include "kernels/primitives.h"

namespace lossd::kernels {

template <class V, int kCount>
struct Several {
  using Lane = V;

  LOSSD_INLINE V& operator[](int i) { return values[i]; }
  LOSSD_INLINE const V& operator[](int i) const { return values[i]; }

  V values[kCount];
};

// One of each input.
template <class V, int kInputs>
struct Elements : Several<V, kInputs> {
  V position;  // In the row. Only for rows of up to 2^24 elements.
};

// The lane type of a term's argument.
#define LOSSD_LANE_OF(x) typename std::remove_cvref_t<decltype(x)>::Lane

// Where one row lies. A gradient may be the memory of any input.
struct RowOperands {
  static constexpr int kMostInputs = RowLoss::kMostInputs;

  int64_t width = 0;
  int64_t start = 0;  // In each gradient.
  FloatsIn inputs[kMostInputs];
  int64_t input_starts[kMostInputs] = {};
  FloatsOut gradients[kMostInputs];  // Each is optional.
};

LOSSD_INLINE bool HasGradient(const RowOperands& row) {
  return row.gradients[0].data != nullptr || row.gradients[1].data != nullptr ||
         row.gradients[2].data != nullptr;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_ROW_H_
