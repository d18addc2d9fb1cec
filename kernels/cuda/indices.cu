#include "kernels/cuda/grid.cuh"
#include "kernels/math/bags.h"
#include "kernels/math/elements.h"
#include "kernels/math/indices.h"

namespace lossd::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads) CheckIndices(const WidenIndices args) {
  ThreadLoop(args.count, [&](int64_t i) {
    const int64_t index = Load(args.in, i);
    const bool is_good = Allows(args, index);
    if (!is_good) LowerTo(args.first_bad, i);
    args.out[i] = is_good ? Shifted(args, index) : 0;
  });
}

__global__ void __launch_bounds__(kBlockThreads) WriteKeys(const KeyIndices args) {
  ThreadLoop(args.count, [&](int64_t i) {
    const int64_t table = TableAt(args, i);
    if (!WriteKey(args, i, table, Load(args.in, i))) return;
    LowerTo(args.first_bad, i);
    LowerTo(args.first_bad_table, table);
  });
}

// Each offset is held against the one before it, good or bad: the first bad one is the same.
__global__ void __launch_bounds__(kBlockThreads) CheckOffsets(const OffsetsToBounds args) {
  ThreadLoop(args.bags + 1, [&](int64_t i) {
    if (i == args.count) {
      args.bounds[i] = args.total;
      return;
    }
    const int64_t offset = Load(args.offsets, i);
    const int64_t previous = i == 0 ? 0 : Load(args.offsets, i - 1);
    if (!Allows(args, i, offset, previous)) LowerTo(args.first_bad, i);
    args.bounds[i] = offset;
  });
}

__global__ void __launch_bounds__(kBlockThreads) ResetBadBounds(const ResetBounds args) {
  if (*args.first_bad == kNoneBad) return;
  ThreadLoop(args.bags + 1, [&](int64_t i) { args.bounds[i] = i == args.bags ? args.total : 0; });
}

}  // namespace

cudaError_t Launch(const WidenIndices& args, const LaunchContext& context) {
  return Start(CheckIndices, ThreadForEach(args.count, context), context, args);
}

cudaError_t Launch(const KeyIndices& args, const LaunchContext& context) {
  return Start(WriteKeys, ThreadForEach(args.count, context), context, args);
}

cudaError_t Launch(const OffsetsToBounds& args, const LaunchContext& context) {
  return Start(CheckOffsets, ThreadForEach(args.bags + 1, context), context, args);
}

cudaError_t Launch(const ResetBounds& args, const LaunchContext& context) {
  return Start(ResetBadBounds, ThreadForEach(args.bags + 1, context), context, args);
}

}  // namespace lossd::kernels::cuda
