#include <algorithm>

#include "kernels/cuda/grid.cuh"
#include "kernels/math/outliers.h"

namespace lossd::kernels::cuda {
namespace {

// A warp looks through the later rows for the next one with its row's target.
__global__ void __launch_bounds__(kBlockThreads) TakeEachTarget(const TakeTargets args) {
  WarpLoop(args.rows, [&](int64_t row) {
    const int32_t column = TargetColumn(args, row);
    const auto rows = static_cast<int>(column < 0 ? 0 : args.rows);
    const int64_t target = args.first_class + column;
    int next = kExactSegment;
    for (int later = static_cast<int>(row) + 1 + Lane(); later < rows; later += kWarp)
      next = args.targets[later] == target ? std::min(next, later) : next;
    LOSSD_UNROLL
    for (int distance = 1; distance < kWarp; distance *= 2)
      next = std::min(next, __shfl_xor_sync(kWholeWarp, next, distance));
    if (Lane() != 0) return;
    TakeTarget(args, row, column, next == kExactSegment ? Outlier::kNone : next);
    if (column >= 0) LowerTo(args.firsts + column, row);
  });
}

}  // namespace

cudaError_t Launch(const TakeTargets& args, const LaunchContext& context) {
  LOSSD_CUDA_TRY(Launch(Fill{args.firsts, args.classes, sizeof(int64_t), Outlier::kNone}, context));
  return Start(TakeEachTarget, WarpForEach(args.rows, context), context, args);
}

}  // namespace lossd::kernels::cuda
