// The primitives of look-ups and their gradients, on the terms of kernels/primitives.h.

#ifndef LOSSD_KERNELS_TABLE_PRIMITIVES_H_
#define LOSSD_KERNELS_TABLE_PRIMITIVES_H_

#include "kernels/primitives.h"

namespace lossd::kernels {

// One of several tables that are looked up together.
struct TableEntry {
  const void* data = nullptr;
  int64_t rows = 0;
  int64_t padding_row = -1;
};

// Tables of one type and width, whose rows have keys: row r of table t is `t << row_bits | r`. All
// padding rows have the key of row 0 of one more entry, which has no data.
struct TableList {
  const TableEntry* entries = nullptr;
  int64_t count = 0;
  int row_bits = 0;
};

// As WidenIndices, but it writes keys. Each table's indices follow those of the one before.
struct KeyIndices {
  IndicesIn in;
  int64_t count = 0;
  TableList tables;
  // Table t starts at bounds[t * step], or without bounds at t * step.
  const int64_t* bounds = nullptr;
  int64_t step = 0;
  const int64_t* first_bad_bound = nullptr;  // Optional. If there is one, no index counts as bad.
  int64_t* out = nullptr;
  int64_t* first_bad = nullptr;
  int64_t* first_bad_table = nullptr;
};

// Rows of a table, each of `width` floats, chosen by checked indices.
struct Lookup {
  FloatsIn table;
  int64_t width = 0;
  const int64_t* rows = nullptr;
  int64_t count = 0;
  int64_t padding_row = -1;  // Is left out of bags, and gets no gradient.
  TableList tables;  // Optional, in place of table.data: `rows` are then keys. Not for Gather.
};

// out[i] = table[rows[i]].
struct Gather {
  Lookup lookup;
  FloatsOut out;
};

enum class BagMode : uint8_t { kSum, kMean, kMax };

// What a bag's gradient needs from its forward pass.
struct BagTrace {
  int64_t* bag_of = nullptr;    // [count]: the bag of each position.
  float* sizes = nullptr;       // [bags]: positions that are not padding.
  uint32_t* winners = nullptr;  // [bags, width]: the position of each maximum. For kMax alone.
};

// Reduces the looked-up rows of each bag, in index order. An empty bag gives zeros.
struct Bag {
  Lookup lookup;
  int64_t bags = 0;
  const int64_t* bounds = nullptr;  // [bags + 1]; if null, every bag has `bag_length` positions.
  int64_t bag_length = 0;
  BagMode mode = BagMode::kSum;
  FloatsIn sample_weights;  // Optional; for kSum alone.
  FloatsOut out;
  BagTrace trace;  // Optional, as a whole.
  // With several tables, each has as many bags. If this is set, `out` and the trace have the first
  // bag of every table, then the second, and so on.
  bool interleaves = false;
};

// A table's gradient: for each row that was looked up, the sum over its positions, in order. Other
// rows of `out` are left alone. Without a trace, each position is a bag of its own.
//
// Here and in DistinctRows, `order` may be a part of a longer sort, cut between rows. lookup.count
// is then the part's length, and the rows of other positions are not read.
struct SegmentSum {
  Lookup lookup;
  const int64_t* order = nullptr;  // From SortByRow.
  FloatsIn upstream;               // [bags, width].
  BagMode mode = BagMode::kSum;
  FloatsIn sample_weights;  // Optional.
  BagTrace trace;
  bool divide_by_frequency = false;
  FloatsOut out;
  const int64_t* slots = nullptr;  // Optional, from DistinctRows: `out` then has only those rows.
};

// Lists the rows of a look-up in order, each once, and without the padding row.
struct DistinctRows {
  Lookup lookup;                   // Its table is not read.
  const int64_t* order = nullptr;  // From SortByRow.
  int64_t* slots = nullptr;        // [count + 1]: the rows that start before each sorted position.
  int64_t* rows = nullptr;         // Each within its own table.
  int64_t* found = nullptr;        // How many `rows` there are.
};

// Writes the RowTerms of a sum that has slots, and whose mode is not kMax.
struct ListTerms {
  SegmentSum sum;  // Its `upstream` and `out` are not used.
  int64_t* bounds = nullptr;
  int64_t* places = nullptr;
  float* factors = nullptr;  // For a mean, or for sample weights.
};

// Gives each position the place of its row among the distinct rows: out[order[i]] = slots[i + 1] -
// 1, or `padding_place` where its row is lookup.padding_row.
struct NumberRows {
  Lookup lookup;                   // Its table is not read.
  const int64_t* order = nullptr;  // From SortByRow.
  const int64_t* slots = nullptr;  // From DistinctRows, of the same lookup.
  int64_t padding_place = 0;
  int64_t* out = nullptr;
};

// Counts what a look-up has below `row`, by a binary search: out[0] positions, and
// out[1] = slots[out[0]] distinct rows. It does so `count` times, each `step` rows further on.
struct CountBelow {
  Lookup lookup;
  const int64_t* order = nullptr;
  const int64_t* slots = nullptr;
  int64_t row = 0;
  int64_t* out = nullptr;  // [count, 2].
  int64_t count = 1;
  int64_t step = 0;
};

// The gradient of per-sample weights: out[i] = table[rows[i]] . upstream[bag_of[i]].
struct LookupDots {
  Lookup lookup;
  const int64_t* bag_of = nullptr;
  FloatsIn upstream;
  FloatsOut out;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_TABLE_PRIMITIVES_H_
