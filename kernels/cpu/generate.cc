#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tiles.h"
#include "kernels/math/random.h"

namespace lossd::kernels::LOSSD_ISA {

void RunGenerate(const Generate& args, Range tiles) {
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const Slice slice = TileOf(tile, args.count);
    const int64_t first = args.first + slice.start;
    // A tile never crosses a multiple of 2^32.
    const Bits high = static_cast<uint32_t>(first >> 32);
    WriteTile(args.out, slice, [&](int64_t i, auto /*vector*/) LOSSD_LOOP_BODY {
      const Bits low = Counting(static_cast<uint32_t>(first + i));
      return Sample<Floats>(args, Words<Bits>{low, high});
    });
  }
}

}  // namespace lossd::kernels::LOSSD_ISA
