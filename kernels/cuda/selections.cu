#include "kernels/cuda/quad_grid.cuh"
#include "kernels/cuda/row_sum.cuh"
#include "kernels/math/selections.h"

namespace lossd::kernels::cuda {
namespace {

constexpr int kMostSearchThreads = 512;

__global__ void __launch_bounds__(kBlockThreads) PickRows(const PickedLoss args) {
  ThreadLoop(args.outer * args.inner, [&](int64_t row) { PickRow(args, row); });
}

__global__ void __launch_bounds__(kBlockThreads, 8) PickTriplets(const HardestTriplets args) {
  ThreadLoop(args.count, [&](int64_t row) {
    if (!PickTriplet(args, row, args.squares + row, args.count)) LowerTo(args.first_bad, row);
  });
}

__global__ void __launch_bounds__(kBlockThreads) CopyKeptRows(const MaskRows args) {
  WarpLoop(args.rows, [&](int64_t row) {
    const int64_t kept = args.targets[row] == args.ignore_index ? 0 : args.width;
    for (int64_t column = Lane() * kQuad; column < args.width; column += kWarp * kQuad) {
      const int64_t start = row * args.width + column;
      const Fetched fetched = Fetch(args.in, QuadAt(start, kept - column));
      StoreQuad({args.out}, QuadAt(start, args.width - column), Widen(args.in.type, fetched));
    }
  });
}

__global__ void __launch_bounds__(kBlockThreads) CopyQuads(const CopyRows args) {
  QuadLoop(args.rows, args.width, [&](int64_t row, int64_t column) {
    const int64_t left = args.width - column;
    const Fetched fetched =
        Fetch(args.in, QuadAt(row * args.in_stride + column, IsKept(args, row) ? left : 0));
    StoreQuad(args.out, QuadAt(row * args.out_stride + column, left), Widen(args.in.type, fetched));
  });
}

// A block for each row. Each thread finds its own first maximum, and those that have the row's
// lower the result to theirs.
__global__ void __launch_bounds__(kMostSearchThreads) FindBestClasses(const BestClasses args) {
  for (int64_t row = blockIdx.x; row < args.rows; row += gridDim.x) {
    const float* const logits = args.logits + row * args.classes;
    float own = -kInfinity;
    int64_t best = 0;
#pragma unroll 8
    for (int64_t c = threadIdx.x; c < args.classes; c += blockDim.x) {
      const float logit = logits[c];
      best = logit > own ? c : best;
      own = fmaxf(own, logit);
    }
    if (threadIdx.x == 0) args.out[row] = INT64_MAX;  // The barriers below come between.
    float maximum[] = {CombineThreads<kWarp>(own, Larger())};
    CombineWarps(maximum, Larger());
    if (own == maximum[0]) LowerTo(&args.out[row], best);
  }
}

}  // namespace

cudaError_t Launch(const PickedLoss& args, const LaunchContext& context) {
  return Start(PickRows, ThreadForEach(args.outer * args.inner, context), context, args);
}

cudaError_t Launch(const HardestTriplets& args, const LaunchContext& context) {
  return Start(PickTriplets, ThreadForEach(args.count, context), context, args);
}

cudaError_t Launch(const MaskRows& args, const LaunchContext& context) {
  return Start(CopyKeptRows, WarpForEach(args.rows, context), context, args);
}

cudaError_t Launch(const CopyRows& args, const LaunchContext& context) {
  return Start(CopyQuads, ThreadForEachQuad(args.rows, args.width, context), context, args);
}

cudaError_t Launch(const BestClasses& args, const LaunchContext& context) {
  const unsigned threads = Least(kMostSearchThreads, (args.classes / kTile + 1) * kWarp);
  return Start(FindBestClasses, {BlocksFor(args.rows, 1, context), threads}, context, args);
}

}  // namespace lossd::kernels::cuda
