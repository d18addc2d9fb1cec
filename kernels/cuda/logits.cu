#include "kernels/cuda/quad_grid.cuh"
#include "kernels/math/largest.h"
#include "kernels/math/logits.h"

namespace lossd::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads) ShapeQuads(const ShapeLogits args) {
  QuadLoop(args.rows, args.classes, [&](int64_t row, int64_t column) {
    const Quad quad = QuadOfRow(row, column, args.classes);
    Four<float> logits = Widen(DType::kFloat32, Fetch({args.logits}, quad));
    if (args.bias.data != nullptr) {
      const Four<float> bias =
          Widen(args.bias.type, Fetch(args.bias, QuadOfRow(0, column, args.classes)));
      ForEachOfFour([&](int c) { logits[c] += bias[c]; });
    }
    ForEachOfFour([&](int c) { logits[c] = Shaped(logits[c], args.shape); });
    StoreQuad({args.logits}, quad, logits);
  });
}

__global__ void __launch_bounds__(kBlockThreads) BendRows(const BendTargets args) {
  ThreadLoop(args.rows, [&](int64_t row) { BendTarget(args, row); });
}

// A warp reads a row, and its first thread alone touches the heap. Few logits enter that.
__global__ void __launch_bounds__(kBlockThreads) OfferRows(const KeepLargest args) {
  WarpLoop(args.rows, [&](int64_t row) {
    float least = Lane() == 0 ? LogitOf(args.heaps[row * args.k]) : 0.0F;
    for (int64_t first = 0; first < args.classes; first += kWarp) {
      least = __shfl_sync(kWholeWarp, least, 0);
      const int64_t column = first + Lane();
      const bool may_enter =
          column < args.classes && MayEnter(args.logits[row * args.classes + column], least);
      unsigned lanes = may_enter ? 1U << Lane() : 0;
      LOSSD_UNROLL
      for (int distance = 1; distance < kWarp; distance *= 2)
        lanes |= __shfl_xor_sync(kWholeWarp, lanes, distance);
      for (; Lane() == 0 && lanes != 0; lanes &= lanes - 1)
        least = Offer(args, row, first + __ffs(static_cast<int>(lanes)) - 1);
      __syncwarp();
    }
  });
}

__global__ void __launch_bounds__(kBlockThreads) SortRows(const SortLargest args) {
  ThreadLoop(args.rows, [&](int64_t row) { SortRow(args, row); });
}

}  // namespace

cudaError_t Launch(const ShapeLogits& args, const LaunchContext& context) {
  return Start(ShapeQuads, ThreadForEachQuad(args.rows, args.classes, context), context, args);
}

cudaError_t Launch(const BendTargets& args, const LaunchContext& context) {
  return Start(BendRows, ThreadForEach(args.rows, context), context, args);
}

cudaError_t Launch(const KeepLargest& args, const LaunchContext& context) {
  return Start(OfferRows, WarpForEach(args.rows, context), context, args);
}

cudaError_t Launch(const SortLargest& args, const LaunchContext& context) {
  return Start(SortRows, ThreadForEach(args.rows, context), context, args);
}

}  // namespace lossd::kernels::cuda
