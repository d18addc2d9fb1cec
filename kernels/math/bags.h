#ifndef LOSSD_KERNELS_MATH_BAGS_H_
#define LOSSD_KERNELS_MATH_BAGS_H_

#include "kernels/math/lane.h"
#include "kernels/primitives.h"

namespace lossd::kernels {

LOSSD_INLINE int64_t BagStart(const Bag& args, int64_t bag) {
  return args.bounds != nullptr ? args.bounds[bag] : bag * args.bag_length;
}

// Counts the positions of a bag that are not padding, and writes its trace if one is wanted.
LOSSD_INLINE float TraceBag(const Bag& args, int64_t bag) {
  const int64_t end = BagStart(args, bag + 1);
  int64_t size = 0;
  for (int64_t i = BagStart(args, bag); i < end; ++i) {
    if (args.lookup.rows[i] != args.lookup.padding_row) ++size;
    if (args.trace.bag_of != nullptr) args.trace.bag_of[i] = bag;
  }
  if (args.trace.sizes != nullptr) args.trace.sizes[bag] = static_cast<float>(size);
  return static_cast<float>(size);
}

// Whether `value` replaces a bag's maximum. The first of equals stays, and so does the first NaN.
template <class V>
LOSSD_INLINE auto Beats(V value, V maximum) {
  return Both(Not(value <= maximum), IsNumber(maximum));
}

template <class Sorted>
LOSSD_INLINE int64_t SortedRow(const Sorted& args, int64_t i) {
  return args.lookup.rows[args.order[i]];
}

// Whether a row's segment of the sorted positions starts at `i`. The padding row has no segment.
template <class Sorted>
LOSSD_INLINE bool StartsSegment(const Sorted& args, int64_t i) {
  const int64_t row = SortedRow(args, i);
  return row != args.lookup.padding_row && (i == 0 || SortedRow(args, i - 1) != row);
}

// The end of the segment that starts at `i`; or `i`, if none does.
LOSSD_INLINE int64_t SegmentEnd(const SegmentSum& args, int64_t i) {
  if (!StartsSegment(args, i)) return i;
  const int64_t row = SortedRow(args, i);
  while (i < args.lookup.count && SortedRow(args, i) == row) ++i;
  return i;
}

// Where the sum of the segment that starts at `i` goes.
LOSSD_INLINE int64_t OutputRow(const SegmentSum& args, int64_t i) {
  return args.slots != nullptr ? args.slots[i] : SortedRow(args, i);
}

LOSSD_INLINE void NumberPosition(const NumberRows& args, int64_t i) {
  const bool is_padding = SortedRow(args, i) == args.lookup.padding_row;
  args.out[args.order[i]] = is_padding ? args.padding_place : args.slots[i + 1] - 1;
}

LOSSD_INLINE void SearchAndCount(const CountBelow& args) {
  int64_t low = 0;
  for (int64_t high = args.lookup.count; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    if (SortedRow(args, middle) < args.row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  args.out[0] = low;
  args.out[1] = args.slots[low];
}

LOSSD_INLINE int64_t BagOf(const SegmentSum& args, int64_t position) {
  return args.trace.bag_of != nullptr ? args.trace.bag_of[position] : position;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_BAGS_H_
