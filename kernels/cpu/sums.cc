#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row_sum.h"

namespace lossd::kernels::LOSSD_ISA {

void RunSumTiles(const SumTiles& args, Range tiles) {
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const Slice slice = TileOf(tile, args.count);
    TileReader reader;
    const float* const in = reader.Read(args.in, slice);
    args.tile_sums[tile] = TileSum(
        slice.count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY { return vector.Load(in + i); });
  }
}

}  // namespace lossd::kernels::LOSSD_ISA
