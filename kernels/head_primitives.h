// The primitives of fused heads, on the terms of kernels/primitives.h.

#ifndef LOSSD_KERNELS_HEAD_PRIMITIVES_H_
#define LOSSD_KERNELS_HEAD_PRIMITIVES_H_

#include "kernels/primitives.h"

namespace lossd::kernels {

// The formulas of kernels/math/head_losses.h.
enum class HeadFormula : uint8_t { kCrossEntropy, kLogProbs, kKlDiv, kMixture };

// A loss of softmaxes whose logits come a block at a time. The three primitives below summarise
// each block, merge a row's summaries, and turn a block's logits into their gradient.
struct HeadLoss {
  static constexpr int kMostHeads = 2;  // A student and a teacher.

  HeadFormula formula = HeadFormula::kCrossEntropy;
  int64_t rows = 0;
  int64_t classes = 0;               // Of all blocks. May be 0: there is then no block.
  const int64_t* targets = nullptr;  // A class for each row, if the formula has one head.
  // Where each row is among the upstream values, normalizers, losses and predictions: at its
  // element of `places`, or without those at `first_place` and on.
  const int64_t* places = nullptr;
  int64_t first_place = 0;
  FloatsIn class_weights;  // Optional. Of all classes.
  float smoothing = 0;
  float z_loss = 0;
  float inverse_temperature = 1;
  float teacher_share = 0;           // Of kMixture,
  float student_share = 0;           // of which they make up all,
  const float* softmaxes = nullptr;  // and whose summaries need kKlDiv's normalizer for each row.
};

// Floats for each row.
struct HeadSizes {
  int summary;
  int normalizer;
  int values = 1;  // Of its loss, and of what arrives at that.
};

constexpr HeadSizes SizesOf(HeadFormula formula) {
  if (formula == HeadFormula::kCrossEntropy) return {6, 3};
  if (formula == HeadFormula::kLogProbs) return {4, 3, 2};
  return formula == HeadFormula::kKlDiv ? HeadSizes{5, 5} : HeadSizes{2, 6};
}

// A logit z becomes scale * z, and then cap * tanh(that / cap) unless `cap` is 0.
struct LogitShape {
  constexpr bool IsPlain() const { return scale == 1 && cap == 0; }

  float scale = 1;
  float cap = 0;
};

// Adds a bias to a block's logits, and shapes them, in place.
struct ShapeLogits {
  float* logits = nullptr;
  int64_t rows = 0;
  int64_t classes = 0;
  FloatsIn bias;  // Optional.
  LogitShape shape;
};

// A target's cosine becomes cos(angle + m), or past an angle of pi - m, cosine - m sin(m). Then
// `offset` is taken off.
struct Margin {
  float cos_m = 1;
  float sin_m = 0;
  float m_sin_m = 0;
  float offset = 0;
};

// Puts a margin on the targets in a block's cosines, which it takes anew from their rows. For a
// gradient, it multiplies the targets' elements by the slopes that it found then.
struct BendTargets {
  float* logits = nullptr;
  int64_t rows = 0;
  int64_t classes = 0;
  int64_t first_class = 0;
  const int64_t* targets = nullptr;
  const float* input = nullptr;   // [rows, width], and
  const float* weight = nullptr;  // [classes, width]. Each row has the length 1, or 0.
  int64_t width = 0;
  Margin margin;
  float* slopes = nullptr;  // [rows].
  bool is_gradient = false;
};

// For each kSegment targets, how many are not ignored.
struct CountKept {
  const int64_t* targets = nullptr;
  int64_t count = 0;
  int64_t ignore_index = 0;
  int64_t* counts = nullptr;
};

// Lists those targets in order, with their places.
struct ListKept {
  CountKept counted;
  int64_t* targets = nullptr;
  int64_t* places = nullptr;
};

// Each row has a heap of its k largest logits so far, with their classes, which starts as zeros.
// A NaN is the largest, and the lower class wins a tie. A row's blocks must come in order.
struct KeepLargest {
  const float* logits = nullptr;
  int64_t rows = 0;
  int64_t classes = 0;
  int64_t first_class = 0;  // Every class is below 2^32.
  int64_t k = 1;
  uint64_t* heaps = nullptr;  // [rows, k].
};

// The k largest of each row's heaps, in descending order. It uses the heaps up.
struct SortLargest {
  uint64_t* heaps = nullptr;  // [parts, rows, k].
  int64_t parts = 1;
  int64_t rows = 0;
  int64_t k = 1;
  float* values = nullptr;
  int64_t* classes = nullptr;
};

// What turns the sums of an ExactProduct that `may_defer` into logits. A GPU applies it as it reads
// them, which spares it a pass. A CPU's product never defers, so a CPU ignores it.
struct DeferredSteps {
  const float* rows = nullptr;  // Null if the logits are there already.
  const float* classes = nullptr;
  FloatsIn bias;  // Optional.
};

struct SummarizeBlock {
  HeadLoss loss;
  int64_t block = 0;  // Its classes start at block * kBlock; the last block may be short.
  const float* logits[HeadLoss::kMostHeads] = {};  // Each [rows, the block's classes], contiguous.
  float* summaries = nullptr;                      // This block's: [rows, summary].
  DeferredSteps steps[HeadLoss::kMostHeads];
};

struct MergeBlocks {
  HeadLoss loss;
  const float* summaries = nullptr;  // Those of every block, one after another.
  float* normalizers = nullptr;      // All that a gradient needs.
  float* losses = nullptr;           // Optional, as are the rest.
  // For kCrossEntropy alone: the first largest logit that is not NaN; 0 if none is above -inf.
  int64_t* predictions = nullptr;
  int64_t* correct = nullptr;  // As CrossEntropy's.
};

struct BlockGradient {
  HeadLoss loss;
  int64_t block = 0;
  float* logits[HeadLoss::kMostHeads] = {};
  bool wanted[HeadLoss::kMostHeads] = {};  // Whose gradients replace their logits.
  const float* normalizers = nullptr;      // May come from a client: any bits must be safe.
  Upstream upstream;
  DeferredSteps steps[HeadLoss::kMostHeads];
  LogitShape shapes[HeadLoss::kMostHeads];  // The gradient is that of the logits before these.
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_HEAD_PRIMITIVES_H_
