// The order of every row sum.

#ifndef LOSSD_KERNELS_REFERENCE_ROW_SUM_H_
#define LOSSD_KERNELS_REFERENCE_ROW_SUM_H_

#include "kernels/math/pair_tree.h"
#include "kernels/primitives.h"

namespace lossd::kernels::reference {

// Sums term(i) over one tile of a row of `count` terms. Calls `term` once for each i, in order.
template <class Term>
float TileSum(int64_t tile, int64_t count, Term term) {
  float lanes[kSumLanes] = {};
  const int64_t end = Least(count, (tile + 1) * kTile);
  for (int64_t i = tile * kTile; i < end; ++i) lanes[i % kSumLanes] += term(i);
  for (int half = kSumLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

template <class Term>
float RowSum(int64_t count, Term term) {
  PairTree tree;
  for (int64_t tile = 0; tile * kTile < count; ++tile) tree.Add(TileSum(tile, count, term));
  return tree.Total();
}

}  // namespace lossd::kernels::reference

#endif  // LOSSD_KERNELS_REFERENCE_ROW_SUM_H_
