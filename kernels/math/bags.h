#ifndef LOSSD_KERNELS_MATH_BAGS_H_
#define LOSSD_KERNELS_MATH_BAGS_H_

#include "kernels/math/elements.h"
#include "kernels/math/lane.h"
#include "kernels/table_primitives.h"

namespace lossd::kernels {

LOSSD_INLINE int64_t BagStart(const Bag& args, int64_t bag) {
  return args.bounds != nullptr ? args.bounds[bag] : bag * args.bag_length;
}

// Its row of `out` and of the trace.
LOSSD_INLINE int64_t PlaceOfBag(const Bag& args, int64_t bag) {
  if (!args.interleaves) return bag;
  const int64_t tables = args.lookup.tables.count;
  const int64_t each = args.bags / tables;
  return bag % each * tables + bag / each;
}

// A look-up's row is row RowInTable of TableOf.
LOSSD_INLINE FloatsIn TableOf(const Lookup& lookup, int64_t row) {
  const TableList& tables = lookup.tables;
  return tables.count == 0
             ? lookup.table
             : FloatsIn{tables.entries[row >> tables.row_bits].data, lookup.table.type};
}

LOSSD_INLINE int64_t RowInTable(const Lookup& lookup, int64_t row) {
  return lookup.tables.count == 0 ? row : row & ((int64_t{1} << lookup.tables.row_bits) - 1);
}

LOSSD_INLINE int64_t PaddingKey(const TableList& tables) { return tables.count << tables.row_bits; }

LOSSD_INLINE int64_t TableStart(const KeyIndices& args, int64_t table) {
  return args.bounds != nullptr ? args.bounds[table * args.step] : table * args.step;
}

LOSSD_INLINE int64_t TableAt(const KeyIndices& args, int64_t position) {
  return LastThat(args.tables.count,
                  [&](int64_t table) { return TableStart(args, table) <= position; });
}

// Writes the key of an index. Returns whether it is to be reported as bad.
LOSSD_INLINE bool WriteKey(const KeyIndices& args, int64_t position, int64_t table, int64_t index) {
  const TableEntry& entry = args.tables.entries[table];
  const bool is_good = index >= 0 && index < entry.rows;
  const int64_t row = is_good ? index : 0;
  args.out[position] =
      row == entry.padding_row ? PaddingKey(args.tables) : table << args.tables.row_bits | row;
  return !is_good && (args.first_bad_bound == nullptr || *args.first_bad_bound == kNoneBad);
}

// Counts the positions of a bag that are not padding, and writes its trace if one is wanted.
LOSSD_INLINE float TraceBag(const Bag& args, int64_t bag, int64_t place) {
  const int64_t end = BagStart(args, bag + 1);
  int64_t size = 0;
  for (int64_t i = BagStart(args, bag); i < end; ++i) {
    if (args.lookup.rows[i] != args.lookup.padding_row) ++size;
    if (args.trace.bag_of != nullptr) args.trace.bag_of[i] = place;
  }
  if (args.trace.sizes != nullptr) args.trace.sizes[place] = static_cast<float>(size);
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
  return args.slots != nullptr ? args.slots[i] : RowInTable(args.lookup, SortedRow(args, i));
}

LOSSD_INLINE void NumberPosition(const NumberRows& args, int64_t i) {
  const bool is_padding = SortedRow(args, i) == args.lookup.padding_row;
  args.out[args.order[i]] = is_padding ? args.padding_place : args.slots[i + 1] - 1;
}

LOSSD_INLINE void SearchAndCount(const CountBelow& args, int64_t i) {
  const int64_t row = args.row + i * args.step;
  const int64_t below =
      LastThat(args.lookup.count + 1, [&](int64_t end) { return SortedRow(args, end - 1) < row; });
  args.out[2 * i] = below;
  args.out[2 * i + 1] = args.slots[below];
}

LOSSD_INLINE int64_t BagOf(const SegmentSum& args, int64_t position) {
  return args.trace.bag_of != nullptr ? args.trace.bag_of[position] : position;
}

LOSSD_INLINE void ListTerm(const ListTerms& args, int64_t i) {
  const SegmentSum& sum = args.sum;
  const int64_t position = sum.order[i];
  const int64_t bag = args.places[i] = BagOf(sum, position);
  if (args.factors != nullptr) {
    args.factors[i] = sum.mode == BagMode::kMean ? sum.trace.sizes[bag]
                                                 : Canonical(Load(sum.sample_weights, position));
  }
  const int64_t row = sum.lookup.rows[position];
  if (row == sum.lookup.padding_row) return;
  const int64_t slot = sum.slots[i + 1] - 1;
  if (sum.slots[i] == slot) args.bounds[2 * slot] = i;
  if (i + 1 == sum.lookup.count || SortedRow(sum, i + 1) != row) args.bounds[2 * slot + 1] = i + 1;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_BAGS_H_
