// Marks where each row's segment starts, and scans the marks into the rows' places.

#include "kernels/cuda/grid.cuh"
#include "kernels/math/bags.h"

namespace lossd::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads)
    MarkSegments(const DistinctRows args, uint8_t* marks) {
  ThreadLoop(args.lookup.count, [&](int64_t i) { marks[i] = StartsSegment(args, i) ? 1 : 0; });
}

__global__ void __launch_bounds__(kBlockThreads)
    ListSegments(const DistinctRows args, const uint8_t* marks) {
  ThreadLoop(args.lookup.count + 1, [&](int64_t i) {
    if (i == args.lookup.count) {
      *args.found = args.slots[i];
    } else if (marks[i] != 0) {
      args.rows[args.slots[i]] = RowInTable(args.lookup, SortedRow(args, i));
    }
  });
}

__global__ void __launch_bounds__(kBlockThreads) ListEachTerm(const ListTerms args) {
  ThreadLoop(args.sum.lookup.count, [&](int64_t i) { ListTerm(args, i); });
}

__global__ void __launch_bounds__(kBlockThreads) NumberPositions(const NumberRows args) {
  ThreadLoop(args.lookup.count, [&](int64_t i) { NumberPosition(args, i); });
}

__global__ void __launch_bounds__(kBlockThreads) SearchRows(const CountBelow args) {
  ThreadLoop(args.count, [&](int64_t i) { SearchAndCount(args, i); });
}

int64_t MarkBytes(const DistinctRows& args) { return CeilDiv(args.lookup.count, 8) * 8; }

}  // namespace

int64_t ScratchBytes(const DistinctRows& args, int multiprocessors) {
  return MarkBytes(args) + ScratchBytes(Scan{.count = args.lookup.count}, multiprocessors);
}

cudaError_t Launch(const DistinctRows& args, const LaunchContext& context) {
  const int64_t count = args.lookup.count;
  auto* const marks = reinterpret_cast<uint8_t*>(context.scratch);
  LaunchContext scan_context = context;
  scan_context.scratch += MarkBytes(args);
  LOSSD_CUDA_TRY(Start(MarkSegments, ThreadForEach(count, context), context, args, marks));
  // No mark can be bad, so the scan never touches its `first_bad`.
  LOSSD_CUDA_TRY(
      Launch(Scan{{marks, DType::kUint8}, count, INT64_MAX, false, args.slots}, scan_context));
  return Start(ListSegments, ThreadForEach(count + 1, context), context, args, marks);
}

cudaError_t Launch(const ListTerms& args, const LaunchContext& context) {
  return Start(ListEachTerm, ThreadForEach(args.sum.lookup.count, context), context, args);
}

cudaError_t Launch(const NumberRows& args, const LaunchContext& context) {
  return Start(NumberPositions, ThreadForEach(args.lookup.count, context), context, args);
}

cudaError_t Launch(const CountBelow& args, const LaunchContext& context) {
  return Start(SearchRows, ThreadForEach(args.count, context), context, args);
}

}  // namespace lossd::kernels::cuda
