// Each lane rounds a line of its own, after the lines have been packed as for a product.

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/product_packing.h"
#include "kernels/cpu/rounded_groups.h"
#include "kernels/math/exact_product.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

// Lines in scratch, packed a tile of the depth at a time.
class Strip {
 public:
  Strip(const RoundLines& args, Range lines, float* scratch)
      : args_(args),
        lines_(lines),
        padded_lines_(CeilDiv(lines.end - lines.begin, kLanes) * kLanes),
        scratch_(scratch) {
    ForEachTile(args.out.depth, [&](int64_t first, int64_t count) {
      Pack<kLanes>({args.in.values,
                    args.in.row_stride,
                    args.in.column_stride,
                    lines,
                    {first, first + count}},
                   scratch + first * padded_lines_);
    });
  }

  void Round() const {
    for (int64_t line = lines_.begin; line < lines_.end; line += kLanes) {
      for (int slice = 0; slice < args_.out.slices; ++slice) RoundSlice(line, slice);
    }
  }

 private:
  // Calls body(k, its vector) for the group that starts at `line`.
  template <class Body>
  LOSSD_INLINE void ForEachStep(int64_t line, Body body) const {
    ForEachTile(args_.out.depth, [&](int64_t first, int64_t count) LOSSD_LOOP_BODY {
      float* const panel = scratch_ + first * padded_lines_ + (line - lines_.begin) * count;
#pragma GCC unroll 2
      for (int64_t k = 0; k < count; ++k) body(first + k, panel + k * kLanes);
    });
  }

  void RoundSlice(int64_t line, int slice) const {
    Bits largest = 0U;
    ForEachStep(line, [&](int64_t, const float* at) LOSSD_LOOP_BODY {
      largest = hn::Max(largest.raw, MagnitudeBits(WholeVector::Load(at)).raw);
    });
    const Magnifier<Floats> magnify(FromBits(largest));
    Bits squares = 0U;
    ForEachStep(line, [&](int64_t, const float* at) LOSSD_LOOP_BODY {
      squares = squares + SquareBound(magnify(WholeVector::Load(at)));
    });
    const Rounder<Floats> rounder(magnify, squares);
    const Rounded out = args_.out;
    ShortVector{static_cast<int>(Least(kLanes, out.lines - line))}.Store(
        Canonical(rounder.step()), out.steps + slice * out.lines + line);

    int32_t* const pairs = LineOf(out, slice, line);
    const auto store = [&](auto round, bool leaves_remainder) LOSSD_LOOP_BODY {
      Bits low = 0U;
      ForEachStep(line, [&](int64_t k, float* at) LOSSD_LOOP_BODY {
        const Floats x = WholeVector::Load(at);
        const Floats integer = AsFloat16Holds(round(magnify(x), static_cast<uint32_t>(k)));
        if (leaves_remainder) WholeVector::Store(Remainder(x, integer, rounder.step()), at);
        // An even step's pair is stored at once too, in case it is the last.
        low = k % 2 == 0 ? WholeToBits(integer) & 0xffffU : low | WholeToBits(integer) << 16;
        hn::StoreU(hn::BitCast(IntegerTag(), low.raw), IntegerTag(), pairs + k / 2 * kLanes);
      });
    };
    if (args_.dithers) {
      store([&](Floats x, uint32_t k) LOSSD_LOOP_BODY { return rounder.Dither(x, k); }, false);
    } else {
      store([&](Floats x, uint32_t) LOSSD_LOOP_BODY { return rounder.Round(x); },
            slice + 1 < out.slices);
    }
  }

  const RoundLines& args_;
  const Range lines_;
  const int64_t padded_lines_;
  float* const scratch_;
};

}  // namespace

void RunRoundLines(const RoundLines& args, Range lines, float* scratch) {
  // Where lines lie side by side, a strip takes whole cache lines.
  const int64_t step = args.in.column_stride == 1 ? kLanes : kRoundedLineStep;
  for (int64_t first = lines.begin; first < lines.end; first += step)
    Strip(args, {first, Least(first + step, lines.end)}, scratch).Round();
}

}  // namespace lossd::kernels::LOSSD_ISA
