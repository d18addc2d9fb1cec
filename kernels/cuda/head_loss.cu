// A row of a block of classes stays in registers, and is read once.

#include "kernels/cuda/row.cuh"
#include "kernels/math/exact_product.h"
#include "kernels/math/head_losses.h"

// For each head with DeferredSteps: its classes' steps, and then any bias. A block of threads reads
// them once for all its rows.
extern __shared__ float staged_steps[];

namespace lossd::kernels::cuda {
namespace {

static_assert(kBlock <= ShortRows::kMostWidth);

// Where a head's part of `staged_steps` starts.
template <class Args>
LOSSD_INLINE int StagedBefore(const Args& args, int head) {
  int arrays = 0;
  LOSSD_UNROLL
  for (int n = 0; n < HeadLoss::kMostHeads; ++n) {
    if (n < head && args.steps[n].rows != nullptr)
      arrays += args.steps[n].bias.data != nullptr ? 2 : 1;
  }
  return arrays * static_cast<int>(BlockWidth(args.loss, args.block));
}

template <class Formula, class Args>
LOSSD_DEVICE void StageSteps(const Args& args) {
  if (StagedBefore(args, Formula::kHeads) == 0) return;
  const auto width = static_cast<unsigned>(BlockWidth(args.loss, args.block));
  LOSSD_UNROLL
  for (int n = 0; n < Formula::kHeads; ++n) {
    const DeferredSteps& steps = args.steps[n];
    if (steps.rows == nullptr) continue;
    float* const staged = staged_steps + StagedBefore(args, n);
    for (unsigned c = threadIdx.y * blockDim.x + threadIdx.x; c < width;
         c += blockDim.x * blockDim.y) {
      staged[c] = steps.classes[c];
      if (steps.bias.data != nullptr) staged[width + c] = Load(steps.bias, c);
    }
  }
  __syncthreads();
}

template <class Formula>
struct LogitRow : Row<ShortRows, Formula::kInputs> {
  template <class Args>
  LOSSD_DEVICE LogitRow(const RowOperands& operands, const Args& args, int64_t index)
      : Row<ShortRows, Formula::kInputs>(operands) {
    LOSSD_UNROLL
    for (int n = 0; n < Formula::kHeads; ++n) {
      if (args.steps[n].rows == nullptr) continue;
      const float step = args.steps[n].rows[index];
      const float* const steps = staged_steps + StagedBefore(args, n);
      const float* const bias = steps + operands.width;
      this->Map(n, [&](float sum, int c) { return FromZero(Scaled(sum, step, steps[c])); });
      if (args.steps[n].bias.data != nullptr)
        this->Map(n, [&](float logit, int c) { return logit + bias[c]; });
    }
  }
};

// Rows that share a block of threads are whole warps, and meet at no barrier.
template <class Args, class Formula>
__global__ void __launch_bounds__(ShortRows::kMostThreads, 1)
    RunBlockRows(const __grid_constant__ Args args) {
  StageSteps<Formula>(args);
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; index < args.loss.rows;
       index += step) {
    RunRow<Formula, LogitRow<Formula>>(args, index, threadIdx.x == 0, args, index);
  }
}

// A warp's threads all do the same for a row, so that they can hold its pair trees in registers.
template <class Formula>
__global__ void __launch_bounds__(kBlockThreads)
    MergeRows(const __grid_constant__ MergeBlocks args) {
  WarpLoop(args.loss.rows, [&](int64_t index) {
    const bool is_correct = MergeRow<Formula, WarpPairTree>(args, index, Lane() == 0);
    if (is_correct && args.correct != nullptr) Increment(args.correct);
  });
}

template <class Args>
cudaError_t LaunchOnBlock(const Args& args, const LaunchContext& context) {
  void (*kernel)(Args) = nullptr;
  WithFormula(args.loss, [&](auto formula) { kernel = RunBlockRows<Args, decltype(formula)>; });
  const dim3 threads = ShortRows::Layout(BlockWidth(args.loss, args.block)).threads;
  Grid grid = {BlocksFor(args.loss.rows, threads.y, context), threads,
               StagedBefore(args, HeadLoss::kMostHeads) * sizeof(float)};
  constexpr int kRowsForEachStaging = 8;  // So that the steps add little to the bytes read.
  if (grid.shared_bytes > 0)
    grid.blocks.x = Least(grid.blocks.x, CeilDiv(args.loss.rows, kRowsForEachStaging));
  return Start(kernel, grid, context, args);
}

}  // namespace

cudaError_t Launch(const SummarizeBlock& args, const LaunchContext& context) {
  return LaunchOnBlock(args, context);
}

cudaError_t Launch(const BlockGradient& args, const LaunchContext& context) {
  return LaunchOnBlock(args, context);
}

cudaError_t Launch(const MergeBlocks& args, const LaunchContext& context) {
  void (*kernel)(MergeBlocks) = nullptr;
  WithFormula(args.loss, [&](auto formula) { kernel = MergeRows<decltype(formula)>; });
  return Start(kernel, WarpForEach(args.loss.rows, context), context, args);
}

}  // namespace lossd::kernels::cuda
