#ifndef LOSSD_SERVER_OPS_EXACT_PROJECTION_H_
#define LOSSD_SERVER_OPS_EXACT_PROJECTION_H_

#include <vector>

#include "server/ops/block_sum.h"
#include "server/ops/precision.h"

namespace lossd::server {

// A chunk of a head's rows, and a block of its classes.
struct HeadBlock {
  kernels::FloatsIn input;
  int64_t rows;
  kernels::FloatsIn weight;
  kernels::FloatsIn bias;
  RowRange classes;  // Among those of all shards.
  float* logits;
  int64_t slot;  // Where those are.
};

// A Projection's products at `high` and `medium`. It holds only addresses and sizes.
class ExactProjection {
 public:
  struct Needs {
    int slices;
    int64_t rows;     // Of a chunk.
    int64_t classes;  // Of a block.
    int64_t width;
    int64_t slots;
    bool has_labels;
    bool may_defer;  // Only a loss's block kernels read the logits.
    bool wants_input;
    bool wants_weight;
    DType weight_type;
  };

  static int64_t WorkspaceBytes(const Needs& needs);
  static int64_t LeastScratch(const Needs& needs);

  ExactProjection(const Needs& needs, Allocator allocate);

  // Each Prepare comes before a chunk's first block.
  void PrepareForward(kernels::FloatsIn input, int64_t rows, std::vector<Kernel>& kernels) const;
  void Forward(const HeadBlock& block, std::vector<Kernel>& kernels) const;
  kernels::DeferredSteps StepsOf(const HeadBlock& block) const;

  void PrepareBackward(kernels::FloatsIn input, int64_t rows, std::vector<Kernel>& kernels) const;
  // Comes before the two below. It changes the logits' gradient.
  void TakeTargets(const HeadBlock& block, const int64_t* targets,
                   std::vector<Kernel>& kernels) const;
  void AddToInput(const HeadBlock& block, const BlockSum::Place& place,
                  std::vector<Kernel>& kernels) const;
  // `carried` is the sum of the earlier chunks, or null. `out` may be its memory.
  void AddToWeight(const HeadBlock& block, const float* carried, kernels::FloatsOut out,
                   std::vector<Kernel>& kernels) const;

 private:
  bool Defers() const {
    return needs_.may_defer && needs_.slices == 1 && SegmentsOf(needs_.width) == 1;
  }
  Lines RowsOf(kernels::FloatsIn matrix, int64_t rows) const;
  Lines ColumnsOf(kernels::FloatsIn matrix, int64_t rows) const;
  float* StepsOfSlot(int64_t slot) const { return From(slot_steps_, slot * needs_.classes); }

  Needs needs_;
  RoundedLines input_rows_;
  RoundedLines weight_rows_;
  float* slot_steps_ =
      nullptr;  // Those of the weight's rows, for as long as their logits are kept.
  RoundedLines gradient_rows_;
  RoundedLines weight_columns_;
  RoundedLines gradient_columns_;  // One segment at a time.
  RoundedLines input_columns_;
  float* totals_ = nullptr;  // Of a chunk's segments, for a gradient too narrow to hold them.
  kernels::Outlier* outliers_ = nullptr;
  int64_t* firsts_ = nullptr;  // [segments, classes].
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_EXACT_PROJECTION_H_
