// The primitives of fused heads, on the terms of kernels/primitives.h.

#ifndef LOSSD_KERNELS_HEAD_PRIMITIVES_H_
#define LOSSD_KERNELS_HEAD_PRIMITIVES_H_

#include "kernels/primitives.h"

namespace lossd::kernels {

// The formulas of kernels/math/head_losses.h.
enum class HeadFormula : uint8_t { kCrossEntropy, kKlDiv };

// A loss of softmaxes whose logits come a block at a time. The three primitives below summarise
// each block, merge a row's summaries, and turn a block's logits into their gradient.
struct HeadLoss {
  static constexpr int kMostHeads = 2;  // A student and a teacher.

  HeadFormula formula = HeadFormula::kCrossEntropy;
  int64_t rows = 0;
  int64_t classes = 0;               // Of all blocks. May be 0: there is then no block.
  const int64_t* targets = nullptr;  // Labels; or for kKlDiv an optional mask, with ignore_index 0.
  int64_t ignore_index = 0;          // Such a row has no loss and no gradient, whatever it holds.
  FloatsIn class_weights;            // Optional. Of all classes.
  float smoothing = 0;
  float inverse_temperature = 1;
};

// Floats for each row.
constexpr int SummaryFloats(HeadFormula formula) {
  return formula == HeadFormula::kCrossEntropy ? 6 : 5;
}
constexpr int NormalizerFloats(HeadFormula formula) {
  return formula == HeadFormula::kCrossEntropy ? 3 : 5;
}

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
  float* summaries = nullptr;                      // This block's: [rows, SummaryFloats].
  DeferredSteps steps[HeadLoss::kMostHeads];
};

struct MergeBlocks {
  HeadLoss loss;
  const float* summaries = nullptr;  // Those of every block, one after another.
  float* normalizers = nullptr;      // [rows, NormalizerFloats]: all that a gradient needs.
  float* losses = nullptr;           // Optional, as are the rest.
  // For kCrossEntropy alone: the first largest logit that is not NaN, in ignored rows too; 0 if
  // there is none above -inf.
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
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_HEAD_PRIMITIVES_H_
