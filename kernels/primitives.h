// The primitives that every backend implements, as plain data. Ops compose them and never name a
// backend. Every pointer is device memory; "optional" ones may be null. docs/numerics.md gives the
// order of each sum, and kernels/reference is that page as code.

#ifndef LOSSD_KERNELS_PRIMITIVES_H_
#define LOSSD_KERNELS_PRIMITIVES_H_

#include <cstdint>

#include "lossd/dtype.h"

namespace lossd::kernels {

// Changes whenever any result's bits do.
inline constexpr int kNumericsVersion = 2;

inline constexpr int kTile = 1024;     // Elements in a tile of a row sum.
inline constexpr int kSumLanes = 128;  // Accumulators in a tile.
inline constexpr int kSegment = 1024;  // The longest fma chain of a product.
inline constexpr int kBlock = 4096;    // Classes that a softmax takes together.

// What a `first_bad` slot holds until a check lowers it to the position of a bad element.
inline constexpr int64_t kNoneBad = INT64_MAX;

// Floats of any of the four types, read as float32.
struct FloatsIn {
  const void* data = nullptr;
  DType type = DType::kFloat32;
};

// float32, bfloat16 or float16. A store rounds once, and writes any NaN as the canonical one.
struct FloatsOut {
  void* data = nullptr;
  DType type = DType::kFloat32;
};

// Any integer type, or bool.
struct IndicesIn {
  const void* data = nullptr;
  DType type = DType::kInt64;
};

// The gradient that arrives at a loss: one value for each loss, or one for all.
struct Upstream {
  FloatsIn values;
  bool per_loss = false;
};

// Element (i, j) is at `i * row_stride + j * column_stride`.
struct Matrix {
  FloatsIn values;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// Values that repeat over the elements of a larger tensor. Its adjacent axes in which they vary
// form a run, and the runs are listed from the last axis on.
struct Broadcast {
  static constexpr int kMostRuns = 8;  // As many as 16 axes can have.
  struct Run {
    int64_t inner = 1;  // The tensor's elements for each step along the run.
    int64_t size = 1;
  };

  FloatsIn values;
  int run_count = 0;
  Run runs[kMostRuns];
};

// Writes the low `width` bytes of `pattern`, `count` times.
struct Fill {
  void* out = nullptr;
  int64_t count = 0;
  int width = 0;
  uint64_t pattern = 0;
};

enum class Distribution : uint8_t { kConstant, kUniform, kNormal };

// out[i] = shift + scale * sample(seed, first + i), or just `shift` for a constant.
struct Generate {
  FloatsOut out;
  int64_t count = 0;
  Distribution distribution = Distribution::kConstant;
  uint64_t seed = 0;
  float shift = 0;
  float scale = 1;
  int64_t first = 0;  // A multiple of kTile.
};

// Copies indices as int64. Those outside [0, highest] are bad, except `ignored`. A bad one is
// stored as 0, so that kernels may run before the check is read.
struct WidenIndices {
  IndicesIn in;
  int64_t count = 0;
  int64_t highest = 0;
  bool has_ignored = false;
  int64_t ignored = 0;
  int64_t* out = nullptr;
  int64_t* first_bad = nullptr;  // Optional where no index can be bad.
  int64_t shift = 0;             // Is added to each good index.
};

// Makes the `bags + 1` bounds of bags over `total` indices. Offsets must start at 0, never decrease
// and never pass `total`; if there are `bags + 1` of them, the last must be `total`.
struct OffsetsToBounds {
  IndicesIn offsets;
  int64_t count = 0;
  int64_t bags = 0;
  int64_t total = 0;
  int64_t* bounds = nullptr;
  int64_t* first_bad = nullptr;
};

// If a check of `bags + 1` bounds has failed, gives the last bag every index, so that kernels can
// run before the check is read.
struct ResetBounds {
  const int64_t* first_bad = nullptr;
  int64_t bags = 0;  // At least one.
  int64_t total = 0;
  int64_t* bounds = nullptr;
};

// Writes the `count + 1` running sums of `lengths`, from 0. A length is bad if it is negative or
// takes the sum past `limit`. With `must_reach_limit`, so is the last one if the sum stays below.
struct Scan {
  IndicesIn lengths;
  int64_t count = 0;
  int64_t limit = 0;
  bool must_reach_limit = false;
  int64_t* out = nullptr;
  int64_t* first_bad = nullptr;
};

// Writes the positions 0..count-1 in the stable order of `rows`, which are below `row_count`.
struct SortByRow {
  const int64_t* rows = nullptr;
  int64_t count = 0;
  int64_t row_count = 0;
  int64_t* order = nullptr;
  int64_t* spare = nullptr;  // Workspace of `count` elements.
};

// out[i] = 0 where targets[i] is ignored, else its class's weight, or 1.
struct TargetWeights {
  const int64_t* targets = nullptr;
  int64_t count = 0;
  int64_t ignore_index = 0;
  FloatsIn class_weights;  // Optional.
  float* out = nullptr;
};

// The first half of a row sum: one sum for each tile.
struct SumTiles {
  FloatsIn in;
  int64_t count = 0;
  float* tile_sums = nullptr;
};

// The second half of a row sum. No tile sum is -0.
struct SumTree {
  const float* tile_sums = nullptr;
  int64_t tiles = 0;
  float* out = nullptr;
};

// Divides one value by another, as a mean does: over nothing, it is 0.
struct Average {
  FloatsIn total;
  const float* denominator = nullptr;
  float* out = nullptr;
};

// Softmax cross entropy and its gradients, over the middle axis of [outer, classes, inner]. There
// are `outer * inner` rows. `grad_logits` may be the memory of `logits`.
struct CrossEntropy {
  FloatsIn logits;
  int64_t outer = 0;
  int64_t classes = 0;
  int64_t inner = 1;
  const int64_t* targets = nullptr;  // One for each row; if null, `probabilities` is used.
  FloatsIn probabilities;
  FloatsIn class_weights;  // Optional.
  int64_t ignore_index = 0;
  float smoothing = 0;
  Upstream upstream;  // Needed for a gradient.
  float* losses = nullptr;
  int64_t* correct = nullptr;    // Optional. Grows by the rows whose first maximum is the target.
  FloatsOut grad_logits;         // Optional.
  FloatsOut grad_probabilities;  // Optional.
};

// Minus each row's value at its target, over the middle axis of [outer, classes, inner]. Only those
// elements of the gradient are written.
struct PickedLoss {
  FloatsIn input;
  int64_t outer = 0;
  int64_t classes = 0;
  int64_t inner = 1;
  const int64_t* targets = nullptr;
  FloatsIn class_weights;  // Optional.
  int64_t ignore_index = 0;
  Upstream upstream;  // Needed for a gradient.
  float* losses = nullptr;
  FloatsOut grad_input;  // Optional.
};

// The formulas of kernels/math/row_losses.h.
enum class RowFormula : uint8_t { kTriplet, kSquaredDistance, kSquaredLength, kUnit, kThroughUnit };

enum class Norm : uint8_t { kOne, kTwo, kInfinity };

struct TripletOptions {
  Norm norm = Norm::kTwo;
  bool swap = false;
  float margin = 0;
  float epsilon = 0;       // Is added to each difference.
  float least_square = 0;  // Of a distance in the 2-norm.
};

// A loss of the same row of up to three matrices, with its gradients. A gradient may be the memory
// of any input.
struct RowLoss {
  static constexpr int kMostInputs = 3;

  RowFormula formula = RowFormula::kTriplet;
  FloatsIn inputs[kMostInputs];
  int64_t rows = 0;
  int64_t width = 0;
  // If it is N, row r pairs row r / N of the first input with row r % N of the second.
  int64_t pairs_of = 0;
  TripletOptions triplet;
  Upstream upstream;                 // Needed for a gradient.
  float* losses = nullptr;           // Optional.
  FloatsOut gradients[kMostInputs];  // Each is optional.
};

// Lists each row, then for each the first farthest row of its label, then the first nearest of
// another. A NaN is both farthest and nearest. A row is bad if there is no other label.
struct HardestTriplets {
  const float* squares = nullptr;  // [count, count], and symmetric.
  IndicesIn labels;
  int64_t count = 0;
  int64_t* rows = nullptr;  // [3, count].
  int64_t* first_bad = nullptr;
};

// Copies rows that lie at any stride.
struct CopyRows {
  FloatsIn in;
  int64_t in_stride = 0;
  int64_t rows = 0;
  int64_t width = 0;
  FloatsOut out;
  int64_t out_stride = 0;
  const int64_t* in_rows = nullptr;   // Optional: which rows of `in` are read,
  const int64_t* out_rows = nullptr;  // and which distinct ones of `out` they become.
};

// The formulas of kernels/math/elementwise_losses.h.
enum class Formula : uint8_t {
  kKlDiv,
  kKlDivLogTarget,
  kBinaryCrossEntropy,
  kSquaredError,
  kAbsoluteError,
  kHuber
};

// A loss of each (input, target) pair, with its gradients, in one pass. Every output is optional.
struct ElementwiseLoss {
  Formula formula = Formula::kKlDiv;
  FloatsIn input;
  FloatsIn target;
  int64_t count = 0;
  float parameter = 1;   // For the formulas that have one,
  Broadcast parameters;  // unless this gives each element its own.
  Broadcast weights;     // Optional.
  Upstream upstream;     // Needed for a gradient.
  float* losses = nullptr;
  float* tile_sums = nullptr;
  FloatsOut grad_input;
  FloatsOut grad_target;
  int64_t* first_bad = nullptr;  // Of the targets that the formula refuses, if it can.
};

// out[rows, columns] = left[rows, depth] x right[depth, columns] + bias.
struct Product {
  Matrix left;
  Matrix right;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  FloatsIn bias;            // Optional. With one row, it may be the memory of `out`.
  int64_t bias_stride = 1;  // 0 gives every column the same bias.
  FloatsOut out;
  // Optional, for a depth of at most one segment: chains go on from these, not from +0. They are
  // laid out as `out` is, and may be its memory.
  const float* carried = nullptr;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_PRIMITIVES_H_
