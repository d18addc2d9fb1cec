#include "kernels/cuda/tile.cuh"
#include "kernels/math/elements.h"
#include "kernels/math/masses.h"

namespace lossd::kernels::cuda {
namespace {

constexpr int kTreeWarps = 32;

__global__ void __launch_bounds__(kBlockThreads) WeighTargets(const TargetWeights args) {
  ThreadLoop(args.count, [&](int64_t i) {
    const int64_t target = args.targets[i];
    args.out[i] = target == args.ignore_index ? 0.0F : LoadWeight(args.class_weights, target);
  });
}

LOSSD_DEVICE float SumOfTile(FloatsIn in, int64_t first, int64_t count) {
  const Tile<> tile(first, count - first);
  Tile<>::Values values;
  tile.Load(in, values);
  return tile.Sum([&](int i) { return values[i]; });
}

__global__ void __launch_bounds__(kBlockThreads) SumEachTile(const SumTiles args) {
  WarpLoop(CeilDiv(args.count, kTile), [&](int64_t index) {
    const float sum = SumOfTile(args.in, index * kTile, args.count);
    if (Lane() == 0) args.tile_sums[index] = sum;
  });
}

// One block, each of whose warps takes `span` tile sums.
__global__ void __launch_bounds__(kTreeWarps* kWarp) SumTileSums(const SumTree args, int64_t span) {
  const int64_t end = Least(args.tiles, (WarpInBlock() + 1) * span);
  WarpPairTree tree;
  for (int64_t i = WarpInBlock() * span + Lane(); i - Lane() < end; i += kWarp) {
    tree.Add(CombineThreads<kWarp>(i < end ? args.tile_sums[i] : 0.0F, Plus()));
  }
  float total[] = {tree.Total()};
  CombineWarps<kTreeWarps>(total, Plus());
  if (threadIdx.x == 0) *args.out = Canonical(total[0]);
}

__global__ void __launch_bounds__(kBlockThreads) SumEachArray(const SumEach args) {
  WarpLoop(args.count, [&](int64_t n) {
    const SumEach::Array array = args.arrays[n];
    WarpPairTree tree;
    for (int64_t first = 0; first < array.count; first += kTile)
      tree.Add(SumOfTile({array.values}, first, array.count));
    const float sum = tree.Total();
    if (Lane() == 0) args.out[n] = ToBits(Canonical(sum));
  });
}

__global__ void __launch_bounds__(1) DivideTotal(const Average args) {
  *args.out = Canonical(MeanOf(Load(args.total, 0), *args.denominator));
}

}  // namespace

cudaError_t Launch(const TargetWeights& args, const LaunchContext& context) {
  return Start(WeighTargets, ThreadForEach(args.count, context), context, args);
}

cudaError_t Launch(const SumTiles& args, const LaunchContext& context) {
  return Start(SumEachTile, WarpForEach(CeilDiv(args.count, kTile), context), context, args);
}

cudaError_t Launch(const SumTree& args, const LaunchContext& context) {
  const int64_t span = kWarp * PartsPerWarp(CeilDiv(args.tiles, kWarp), kTreeWarps);
  const unsigned warps = args.tiles == 0 ? 1 : CeilDiv(args.tiles, span);
  return Start(SumTileSums, {1, warps * kWarp}, context, args, span);
}

cudaError_t Launch(const SumEach& args, const LaunchContext& context) {
  return Start(SumEachArray, WarpForEach(args.count, context), context, args);
}

cudaError_t Launch(const Average& args, const LaunchContext& context) {
  return Start(DivideTotal, {1, 1}, context, args);
}

}  // namespace lossd::kernels::cuda
