// A block of threads holds whole lines in its registers, so each element is read once. The
// integers are float16, line after line, and zeros pad each line. Lines of zeros fill the last quad
// of lines, so that products may take whole quads.

#include <algorithm>

#include "kernels/cuda/quads.cuh"
#include "kernels/math/exact_product.h"

namespace lossd::kernels::cuda {
namespace {

// Each thread has kQuads of the depth, in each of kLines.
template <int kLineCount, int kQuadCount>
struct Share {
  static constexpr int kLines = kLineCount;
  static constexpr int kQuads = kQuadCount;
  static constexpr int kMostThreads = kExactSegment / kQuads / kQuad;
};

using AlongLines = Share<1, 4>;
// Where lines lie side by side, eight floats fill a sector of the memory.
using AcrossLines = Share<8, 2>;

// Gives every thread the whole block's values. 0 must change nothing.
template <class Share, class Combine>
LOSSD_DEVICE void CombineBlock(uint32_t (&values)[Share::kLines], Combine combine) {
  constexpr int kWarps = Share::kMostThreads / kWarp;
  __shared__ uint32_t parts[Share::kLines][kWarps];
  const auto over = [&](uint32_t value, int threads) {
    LOSSD_UNROLL
    for (int distance = 1; distance < threads; distance *= 2)
      value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
    return value;
  };
  Unrolled<Share::kLines>([&](int line) {
    const uint32_t of_warp = over(values[line], kWarp);
    if (Lane() == 0) parts[line][WarpInBlock()] = of_warp;
  });
  __syncthreads();
  const unsigned warp = threadIdx.x % kWarps;
  Unrolled<Share::kLines>([&](int line) {
    values[line] = over(warp < blockDim.x / kWarp ? parts[line][warp] : 0, kWarps);
  });
  // The maxima and the squares have `parts` of their own, and take turns, so one barrier is enough.
}

template <class Share>
class Lines {
 public:
  LOSSD_DEVICE Lines(const RoundLines& args, int64_t first)
      : args_(args), first_(first), depth_(static_cast<int>(args.out.depth)) {
    if constexpr (Share::kLines == 1) {
      ReadAlong();
    } else {
      ReadAcross();
    }
  }

  // Leaves what remains, if there is another slice.
  LOSSD_DEVICE void RoundSlice(int slice) {
    uint32_t largest[Share::kLines] = {};
    Unrolled<Share::kLines>([&](int line) {
      ForEachOfLine([&](int q, int c) {
        largest[line] = std::max(largest[line], MagnitudeBits(At(line, q, c)));
      });
    });
    CombineBlock<Share>(largest, [](uint32_t a, uint32_t b) { return std::max(a, b); });
    uint32_t squares[Share::kLines] = {};
    Unrolled<Share::kLines>([&](int line) {
      const Magnifier<float> magnify(FromBits(largest[line]));
      if (!magnify.is_finite()) ForEachOfLine([&](int q, int c) { At(line, q, c) = 0.0F; });
      ForEachOfLine(
          [&](int q, int c) { squares[line] += SquareBound(magnify.OfFinite(At(line, q, c))); });
    });
    CombineBlock<Share>(squares, [](uint32_t a, uint32_t b) { return a + b; });
    Unrolled<Share::kLines>([&](int line) {
      // Else the compiler keeps each magnified element too, for which there are no registers.
      asm volatile("" : "+r"(largest[line]));
      Write(slice, line, largest[line], squares[line]);
    });
  }

 private:
  static LOSSD_DEVICE int Position(int q) {
    return static_cast<int>((q * blockDim.x + threadIdx.x) * kQuad);
  }

  LOSSD_DEVICE float& At(int line, int q, int c) { return values_[line][q][c]; }

  template <class Body>
  static LOSSD_DEVICE void ForEachOfLine(Body body) {
    Unrolled<Share::kQuads>([&](int q) { ForEachOfFour([&](int c) { body(q, c); }); });
  }

  LOSSD_DEVICE void ReadAlong() {
    const Matrix& in = args_.in;
    Fetched fetched[Share::kQuads];
    Unrolled<Share::kQuads>([&](int q) {
      fetched[q] = Fetch(in.values, QuadAt(first_ * in.row_stride + Position(q),
                                           first_ < args_.out.lines ? depth_ - Position(q) : 0));
    });
    Unrolled<Share::kQuads>([&](int q) { values_[0][q] = Widen(in.values.type, fetched[q]); });
  }

  LOSSD_DEVICE void ReadAcross() {
    constexpr int kLineQuads = Share::kLines / kQuad;
    const Matrix& in = args_.in;
    Fetched fetched[Share::kQuads][kQuad][kLineQuads];
    ForEachOfLine([&](int q, int c) {
      const int k = Position(q) + c;
      Unrolled<kLineQuads>([&](int n) {
        const int64_t line = first_ + n * kQuad;
        fetched[q][c][n] = Fetch(in.values, QuadAt(line + k * in.column_stride,
                                                   k < depth_ ? args_.out.lines - line : 0));
      });
    });
    ForEachOfLine([&](int q, int c) {
      Unrolled<kLineQuads>([&](int n) {
        const Four<float> across = Widen(in.values.type, fetched[q][c][n]);
        ForEachOfFour([&](int i) { At(n * kQuad + i, q, c) = across[i]; });
      });
    });
  }

  LOSSD_DEVICE void Write(int slice, int line, uint32_t largest, uint32_t squares) {
    const Rounded& out = args_.out;
    const Magnifier<float> magnify(FromBits(largest));
    const Rounder<float> rounder(magnify, squares);
    if (threadIdx.x == 0 && first_ + line < out.lines)
      out.steps[slice * out.lines + first_ + line] = Canonical(rounder.step());
    uint16_t* const to =
        out.integers + slice * out.slice_size() + (first_ + line) * out.padded_depth();
    Unrolled<Share::kQuads>([&](int q) {
      if (Position(q) >= static_cast<int>(out.padded_depth())) return;
      Four<uint16_t> halves;
      if (args_.dithers) {
        ForEachOfFour([&](int c) {
          halves[c] = ToFloat16(rounder.Dither(magnify.OfFinite(At(line, q, c)), Position(q) + c));
        });
      } else {
        ForEachOfFour(
            [&](int c) { halves[c] = ToFloat16(rounder.Round(magnify.OfFinite(At(line, q, c)))); });
      }
      __stwb(reinterpret_cast<ushort4*>(to + Position(q)),
             {halves[0], halves[1], halves[2], halves[3]});
      if (slice + 1 == out.slices) return;
      ForEachOfFour([&](int c) {
        At(line, q, c) = Remainder(At(line, q, c), FromFloat16(halves[c]), rounder.step());
      });
    });
  }

  // An integer is never NaN, which spares RoundToFloat16's test.
  static LOSSD_DEVICE uint16_t ToFloat16(float integer) {
    __builtin_assume(IsNumber(integer));
    return RoundToFloat16(integer);
  }

  const RoundLines& args_;
  const int64_t first_;
  const int depth_;
  Four<float> values_[Share::kLines][Share::kQuads];
};

template <class Share>
__global__ void __launch_bounds__(Share::kMostThreads, Share::kLines == 1 ? 3 : 1)
    RoundEachLine(const __grid_constant__ RoundLines args) {
  for (int64_t first = int64_t{blockIdx.x} * Share::kLines; first < WholeQuads(args.out.lines);
       first += int64_t{gridDim.x} * Share::kLines) {
    Lines<Share> lines(args, first);
#pragma unroll 1
    for (int slice = 0; slice < args.out.slices; ++slice) lines.RoundSlice(slice);
  }
}

template <class Share>
cudaError_t LaunchAs(const RoundLines& args, const LaunchContext& context) {
  const int64_t warps = CeilDiv(args.out.depth, Share::kQuads * kQuad * kWarp);
  return Start(RoundEachLine<Share>,
               {BlocksFor(WholeQuads(args.out.lines), Share::kLines, context),
                static_cast<unsigned>((warps == 0 ? 1 : warps) * kWarp)},
               context, args);
}

}  // namespace

cudaError_t Launch(const RoundLines& args, const LaunchContext& context) {
  return args.in.column_stride == 1 ? LaunchAs<AlongLines>(args, context)
                                    : LaunchAs<AcrossLines>(args, context);
}

}  // namespace lossd::kernels::cuda
