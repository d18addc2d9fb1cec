#include "kernels/math/elements.h"
#include "kernels/math/masses.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/row_sum.h"

namespace lossd::kernels {

void reference::RunSumTiles(const SumTiles& args, Range tiles) {
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    args.tile_sums[tile] = TileSum(tile, args.count, [&](int64_t i) { return Load(args.in, i); });
  }
}

void Run(const SumTree& args) {
  PairTree tree;
  for (int64_t tile = 0; tile < args.tiles; ++tile) tree.Add(args.tile_sums[tile]);
  *args.out = Canonical(tree.Total());
}

void Run(const SumEach& args, Range arrays) {
  for (int64_t n = arrays.begin; n < arrays.end; ++n) {
    const SumEach::Array array = args.arrays[n];
    args.out[n] = ToBits(
        Canonical(reference::RowSum(array.count, [&](int64_t i) { return array.values[i]; })));
  }
}

void Run(const Average& args) {
  *args.out = Canonical(MeanOf(Load(args.total, 0), *args.denominator));
}

void Run(const TargetWeights& args, Range elements) {
  const TargetWeights local = args;  // A copy, which the stores below cannot alias.
  for (int64_t i = elements.begin; i < elements.end; ++i) {
    const int64_t target = local.targets[i];
    local.out[i] = target == local.ignore_index ? 0.0F : LoadWeight(local.class_weights, target);
  }
}

void AddCount(int64_t* total, int64_t count) { __atomic_fetch_add(total, count, __ATOMIC_RELAXED); }

}  // namespace lossd::kernels
