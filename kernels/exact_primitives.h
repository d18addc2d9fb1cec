// The primitives of exact products, on the terms of kernels/primitives.h.
// kernels/math/exact_product.h has their arithmetic.

#ifndef LOSSD_KERNELS_EXACT_PRIMITIVES_H_
#define LOSSD_KERNELS_EXACT_PRIMITIVES_H_

#include "kernels/primitives.h"

namespace lossd::kernels {

inline constexpr int kExactSegment = 4096;  // The most depth that is rounded together.

// One segment of an operand. Its lines are a left operand's rows, or a right operand's columns.
// A second slice holds what rounding left over from the first.
struct Rounded {
  constexpr int64_t padded_lines() const { return (lines + 15) / 16 * 16; }
  constexpr int64_t padded_depth() const { return (depth + 7) / 8 * 8; }
  constexpr int64_t slice_size() const { return padded_lines() * padded_depth(); }

  // [slices, slice_size], aligned to 16 bytes. Each backend has its own form and order for them.
  uint16_t* integers = nullptr;
  float* steps = nullptr;  // [slices, lines].
  int64_t lines = 0;
  int64_t depth = 0;
  int slices = 1;
};

struct RoundLines {
  Matrix in;  // [lines, depth]. One of its strides is 1.
  Rounded out;
  bool dithers = false;  // For a gradient. Only with one slice.
};

// An element that would take up most of its line's length. It stays out of the rounding, and is
// multiplied in float32. A matrix has at most one in each row, so they are listed by row.
struct Outlier {
  static constexpr int64_t kNone = INT64_MAX;

  float value;
  int32_t column;  // Or -1, if the row has none.
  int64_t next;    // The next row that has one in this column.
};

// Makes outliers of the targets' elements in a block of logits' gradients, and leaves zeros there.
struct TakeTargets {
  float* gradients = nullptr;
  int64_t rows = 0;  // At most kExactSegment.
  int64_t classes = 0;
  int64_t first_class = 0;
  const int64_t* targets = nullptr;
  Outlier* outliers = nullptr;  // [rows].
  int64_t* firsts = nullptr;    // [classes]: the first row that has an outlier there.
};

// Those of a left operand. Each adds its value times a row of `right`, in the order of the depth.
struct Outliers {
  const Outlier* by_row = nullptr;  // Null if there are none.
  const int64_t* firsts = nullptr;  // Only if the operand is the transpose of their matrix.
  FloatsIn right;                   // [depth, columns], as it was before rounding.
};

// Matrices to add to a result, the last first: sums[0] + (sums[1] + ... result).
struct EarlierSums {
  const float* first = nullptr;  // May be the memory of the result.
  int count = 0;
  int64_t row_stride = 0;
  int64_t matrix_stride = 0;
};

// out[left.lines, right.lines] = earlier + (left x right + outliers) + bias.
struct ExactProduct {
  constexpr int slice_products() const { return left.slices == 1 ? 1 : 3; }

  Rounded left;
  Rounded right;  // Of the same depth and slices.
  Outliers outliers;
  EarlierSums earlier;
  FloatsIn bias;            // Optional.
  int64_t bias_stride = 1;  // 0 gives every column the same bias.
  FloatsOut out;
  int64_t out_stride = 0;
  // Only a head's block kernels will read `out`, and with DeferredSteps. That needs one slice, a
  // contiguous float32 `out`, and no outliers or earlier sums.
  bool may_defer = false;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_EXACT_PRIMITIVES_H_
