// What a head's formulas are written in, over the `Row` of kernels/math/row.h. Each has:
//
//   Summarize  The Summary of a row's classes in one block.
//   Merge      The row's values and Normalizer, from the summaries of all its blocks, of which
//              there is at least one.
//   Gradient   Writes the gradient of a row's logits in one block, from the Normalizer.
//
// `Tree` is the backend's PairTree.

#ifndef LOSSD_KERNELS_MATH_HEAD_FORMULA_H_
#define LOSSD_KERNELS_MATH_HEAD_FORMULA_H_

#include "kernels/head_primitives.h"
#include "kernels/math/rounding.h"
#include "kernels/math/row.h"

namespace lossd::kernels {

LOSSD_INLINE int64_t BlockWidth(const HeadLoss& loss, int64_t block) {
  return Least(kBlock, loss.classes - block * kBlock);
}

LOSSD_INLINE int64_t PlaceOf(const HeadLoss& loss, int64_t index) {
  return loss.places != nullptr ? loss.places[index] : loss.first_place + index;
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

// A formula uses as many as its HeadSizes say.
using RowValues = Several<float, 2>;

template <class Normalizer>
struct MergedRow {
  Normalizer normalizer = {};
  RowValues values = {};
  int64_t prediction = 0;
  bool is_correct = false;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_HEAD_FORMULA_H_
