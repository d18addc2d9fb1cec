#include "kernels/cuda/quad_grid.cuh"
#include "kernels/math/selections.h"

namespace lossd::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads) PickRows(const PickedLoss args) {
  ThreadLoop(args.outer * args.inner, [&](int64_t row) { PickRow(args, row); });
}

__global__ void __launch_bounds__(kBlockThreads, 8) PickTriplets(const HardestTriplets args) {
  ThreadLoop(args.count, [&](int64_t row) {
    if (!PickTriplet(args, row, args.squares + row, args.count)) LowerTo(args.first_bad, row);
  });
}

__global__ void __launch_bounds__(kBlockThreads) CopyQuads(const CopyRows args) {
  QuadLoop(args.rows, args.width, [&](int64_t row, int64_t column) {
    const int64_t left = args.width - column;
    const Fetched fetched = Fetch(args.in, QuadAt(InStart(args, row) + column, left));
    StoreQuad(args.out, QuadAt(OutStart(args, row) + column, left), Widen(args.in.type, fetched));
  });
}

}  // namespace

cudaError_t Launch(const PickedLoss& args, const LaunchContext& context) {
  return Start(PickRows, ThreadForEach(args.outer * args.inner, context), context, args);
}

cudaError_t Launch(const HardestTriplets& args, const LaunchContext& context) {
  return Start(PickTriplets, ThreadForEach(args.count, context), context, args);
}

cudaError_t Launch(const CopyRows& args, const LaunchContext& context) {
  return Start(CopyQuads, ThreadForEachQuad(args.rows, args.width, context), context, args);
}

}  // namespace lossd::kernels::cuda
