// The order of kernels/reference/row_sum.h, on vectors.

#ifndef LOSSD_KERNELS_CPU_ROW_SUM_H_
#define LOSSD_KERNELS_CPU_ROW_SUM_H_

#include "kernels/cpu/tiles.h"
#include "kernels/math/pair_tree.h"

namespace lossd::kernels::LOSSD_ISA {

template <class Tag>
LOSSD_INLINE float FoldByHalves(Tag /*tag*/, hn::Vec<Tag> lanes) {
  if constexpr (hn::MaxLanes(Tag()) == 1) {
    return hn::GetLane(lanes);
  } else {
    const hn::Half<Tag> half;
    return FoldByHalves(half, hn::Add(hn::LowerHalf(half, lanes), hn::UpperHalf(half, lanes)));
  }
}

// The running sums of one tile.
class LaneSums {
 public:
  LOSSD_INLINE LaneSums() {
    LOSSD_UNROLL
    for (Floats& sum : sums_) sum = 0.0F;
  }

  // Takes the vector of elements from `i` on. They must come in order.
  LOSSD_INLINE void Add(int64_t i, Floats terms) {
    Floats& sum = sums_[static_cast<size_t>(i) / kLanes % kVectors];
    sum = sum + terms;
  }

  LOSSD_INLINE float Fold() {
    LOSSD_UNROLL
    for (size_t half = kVectors / 2; half > 0; half /= 2) {
      LOSSD_UNROLL
      for (size_t i = 0; i < half; ++i) sums_[i] = sums_[i] + sums_[i + half];
    }
    return FoldByHalves(FloatTag(), sums_[0].raw);
  }

 private:
  static constexpr size_t kVectors = kSumLanes / kLanes;

  Floats sums_[kVectors];
};

// Sums term(i, vector) over one tile of `count` elements. Padding adds +0, which changes nothing,
// because a lane that starts at +0 never holds -0.
template <class Term>
LOSSD_INLINE float TileSum(int64_t count, Term term) {
  LaneSums sums;
  ForEachVector(count, [&](int64_t i, auto vector)
                           LOSSD_LOOP_BODY { sums.Add(i, vector.Pad(term(i, vector), 0.0F)); });
  return sums.Fold();
}

// TileSum of at most kSumLanes elements. Unrolled, its sums stay in registers, which is most of the
// time of a table's narrow rows.
template <class Term>
LOSSD_INLINE float NarrowSum(int64_t count, Term term) {
  LaneSums sums;
  LOSSD_UNROLL
  for (int64_t i = 0; i < kSumLanes; i += kLanes) {
    if (i + kLanes <= count) {
      sums.Add(i, term(i, WholeVector{}));
    } else if (i < count) {
      const ShortVector vector = {static_cast<int>(count - i)};
      sums.Add(i, vector.Pad(term(i, vector), 0.0F));
    }
  }
  return sums.Fold();
}

// Combines tile_sum(first, count) over the tiles of `total` elements.
template <class Sum>
LOSSD_INLINE float RowSum(int64_t total, Sum tile_sum) {
  PairTree tree;
  ForEachTile(total, [&](int64_t first, int64_t count) { tree.Add(tile_sum(first, count)); });
  return tree.Total();
}

}  // namespace lossd::kernels::LOSSD_ISA

#endif  // LOSSD_KERNELS_CPU_ROW_SUM_H_
