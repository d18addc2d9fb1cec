// A row of a block of classes stays in registers, and is read once.

#include "kernels/cuda/row.cuh"
#include "kernels/math/head_losses.h"

namespace lossd::kernels::cuda {
namespace {

static_assert(kBlock <= ShortRows::kMostWidth);

// Rows that share a block of threads are whole warps, and meet at no barrier.
template <class Args, class Formula>
__global__ void __launch_bounds__(ShortRows::kMostThreads, 1)
    RunBlockRows(const __grid_constant__ Args args) {
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; index < args.loss.rows;
       index += step) {
    RunRow<Formula, Row<ShortRows, Formula::kInputs>>(args, index, threadIdx.x == 0);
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
  return Start(kernel, {BlocksFor(args.loss.rows, threads.y, context), threads}, context, args);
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
