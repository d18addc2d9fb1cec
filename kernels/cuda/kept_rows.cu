// A warp takes a segment of targets, and each of its threads a run of those.

#include "kernels/cuda/grid.cuh"

namespace lossd::kernels::cuda {
namespace {

// Calls body(place) for each target in this thread's run that is not ignored.
template <class Body>
LOSSD_DEVICE void ForEachKept(const CountKept& args, int64_t segment, Body body) {
  constexpr int kRun = kSegment / kWarp;
  const int64_t first = segment * kSegment + int64_t{Lane()} * kRun;
  for (int64_t i = first; i < Least(first + kRun, args.count); ++i) {
    if (args.targets[i] != args.ignore_index) body(i);
  }
}

// The sum of this thread's value and those of the threads before it.
LOSSD_DEVICE int64_t RunningSum(int64_t value) {
  LOSSD_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t before = __shfl_up_sync(kWholeWarp, value, distance);
    if (Lane() >= distance) value += before;
  }
  return value;
}

LOSSD_DEVICE int64_t KeptInRun(const CountKept& args, int64_t segment) {
  int64_t kept = 0;
  ForEachKept(args, segment, [&](int64_t /*place*/) { ++kept; });
  return kept;
}

__global__ void __launch_bounds__(kBlockThreads) CountSegments(const CountKept args) {
  WarpLoop(CeilDiv(args.count, kSegment), [&](int64_t segment) {
    const int64_t kept = RunningSum(KeptInRun(args, segment));
    if (Lane() == kWarp - 1) args.counts[segment] = kept;
  });
}

__global__ void __launch_bounds__(kBlockThreads, 1) ListSegments(const ListKept args) {
  const CountKept& counted = args.counted;
  WarpLoop(CeilDiv(counted.count, kSegment), [&](int64_t segment) {
    int64_t earlier = 0;
    for (int64_t other = Lane(); other < segment; other += kWarp) earlier += counted.counts[other];
    earlier = __shfl_sync(kWholeWarp, RunningSum(earlier), kWarp - 1);
    const int64_t own = KeptInRun(counted, segment);
    int64_t next = earlier + RunningSum(own) - own;
    ForEachKept(counted, segment, [&](int64_t place) {
      args.targets[next] = counted.targets[place];
      args.places[next++] = place;
    });
  });
}

}  // namespace

cudaError_t Launch(const CountKept& args, const LaunchContext& context) {
  return Start(CountSegments, WarpForEach(CeilDiv(args.count, kSegment), context), context, args);
}

cudaError_t Launch(const ListKept& args, const LaunchContext& context) {
  const int64_t segments = CeilDiv(args.counted.count, kSegment);
  return Start(ListSegments, WarpForEach(segments, context), context, args);
}

}  // namespace lossd::kernels::cuda
