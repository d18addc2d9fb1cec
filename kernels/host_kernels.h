// The primitives as host functions. Each does a range of its work, so that a CPU device can split
// it over threads; the split never changes the bits. All are thread-safe on disjoint ranges.

#ifndef LOSSD_KERNELS_HOST_KERNELS_H_
#define LOSSD_KERNELS_HOST_KERNELS_H_

#include <cstdint>

#include "kernels/exact_primitives.h"
#include "kernels/head_primitives.h"
#include "kernels/primitives.h"
#include "kernels/table_primitives.h"
#include "kernels/training_primitives.h"

namespace lossd::kernels {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
};

// The primitives that have a form for each instruction set. `scratch` is the calling thread's own,
// and aligned to 64 bytes.
struct HostKernels {
  const char* name;
  void (*generate)(const Generate&, Range tiles);
  void (*sum_tiles)(const SumTiles&, Range tiles);
  void (*cross_entropy)(const CrossEntropy&, Range rows, float* scratch);
  void (*row_loss)(const RowLoss&, Range rows);
  void (*copy_rows)(const CopyRows&, Range rows);
  void (*summarize_block)(const SummarizeBlock&, Range rows);
  void (*block_gradient)(const BlockGradient&, Range rows);
  void (*shape_logits)(const ShapeLogits&, Range rows);
  void (*keep_largest)(const KeepLargest&, Range rows);
  void (*elementwise_loss)(const ElementwiseLoss&, Range tiles);
  void (*product)(const Product&, Range rows, Range columns, float* scratch);
  void (*round_lines)(const RoundLines&, Range lines, float* scratch);
  void (*exact_product)(const ExactProduct&, Range rows, Range columns, float* scratch);
  void (*gather)(const Gather&, Range positions);
  void (*bag)(const Bag&, Range bags);
  void (*segment_sum)(const SegmentSum&, Range sorted_positions);
  void (*lookup_dots)(const LookupDots&, Range positions);
  void (*add_rows)(const AddRows&, Range rows);
  void (*update)(const Update&, Range rows);
};

// The largest block of a product that one call may be given, and the multiples at which blocks
// waste no lanes. Those of an exact product must start at such multiples.
inline constexpr int64_t kMaxProductRows = 512;
inline constexpr int64_t kMaxProductColumns = 1536;
inline constexpr int64_t kProductRowStep = 8;
inline constexpr int64_t kProductColumnStep = 48;

// Ranges of lines to round start at multiples of this.
inline constexpr int64_t kRoundedLineStep = 32;

// The floats of scratch that a call needs, on any instruction set.
int64_t ScratchFloats(const CrossEntropy& args);
int64_t ScratchFloats(const Product& args);
int64_t ScratchFloats(const RoundLines& args);
int64_t ScratchFloats(const ExactProduct& args);

// The primitives that gain nothing from vectors.
void Run(const Fill& args, Range elements);
void Run(const WidenIndices& args, Range elements);
void Run(const TargetWeights& args, Range elements);
void Run(const PickedLoss& args, Range rows);
void Run(const HardestTriplets& args, Range rows);
void Run(const MergeBlocks& args, Range rows);
void Run(const BendTargets& args, Range rows);
void Run(const SortLargest& args, Range rows);
void Run(const NumberRows& args, Range sorted_positions);
void Run(const KeyIndices& args, Range positions);
void Run(const ListTerms& args, Range sorted_positions);
void Run(const SumEach& args, Range arrays);
void Run(const OffsetsToBounds& args);
void Run(const ResetBounds& args);
void Run(const Scan& args);
void Run(const DistinctRows& args);
void Run(const CountBelow& args);
void Run(const CountKept& args);
void Run(const ListKept& args);
void Run(const TakeTargets& args);
void Run(const SumTree& args);
void Run(const Average& args);

void Run(const UpdateList& args, Range rows, const HostKernels& kernels);

// A sort deals its positions into buckets, by their rows' top bits. Then each bucket is sorted.
struct SortBuckets {
  static constexpr int kCount = 256;

  int64_t starts[kCount + 1];
};
SortBuckets Deal(const SortByRow& args);
void Run(const SortByRow& args, const SortBuckets& dealt, Range buckets);

// Atomic, for slots that every thread of a primitive shares.
void RecordBad(int64_t* first_bad, int64_t position);
void AddCount(int64_t* total, int64_t count);

// Plain loops: the definition of every result, and the fallback.
const HostKernels& ReferenceKernels();

// The forms that this processor can run, fastest first. The last is the reference, and a null
// follows it.
const HostKernels* const* SupportedKernels();

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_HOST_KERNELS_H_
