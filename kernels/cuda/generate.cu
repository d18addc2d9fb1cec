#include "kernels/cuda/quads.cuh"
#include "kernels/math/random.h"

namespace lossd::kernels::cuda {
namespace {

constexpr int kPiece = sizeof(ulonglong2);

// Byte n of `pattern` goes to each address that is n past a multiple of 8. Pieces are counted from
// the boundary at or before `out`.
__global__ void __launch_bounds__(kBlockThreads)
    FillBytes(uint8_t* out, int64_t bytes, uint64_t pattern) {
  const auto skipped = static_cast<int64_t>(reinterpret_cast<uintptr_t>(out) % kPiece);
  ThreadLoop(CeilDiv(skipped + bytes, kPiece), [&](int64_t piece) {
    const int64_t first = piece * kPiece - skipped;
    if (first >= 0 && first + kPiece <= bytes) {
      *reinterpret_cast<ulonglong2*>(out + first) = {pattern, pattern};
      return;
    }
    for (int n = 0; n < kPiece; ++n) {
      if (first + n >= 0 && first + n < bytes) out[first + n] = pattern >> (n % 8 * 8);
    }
  });
}

__global__ void __launch_bounds__(kBlockThreads) GenerateSamples(const Generate args) {
  ThreadLoop(CeilDiv(args.count, kQuad), [&](int64_t quad) {
    const int64_t first = quad * kQuad;
    Four<float> samples;
    ForEachOfFour([&](int c) {
      const Words<uint32_t> index = {static_cast<uint32_t>(args.first + first + c),
                                     static_cast<uint32_t>((args.first + first) >> 32)};
      samples[c] = Sample<float>(args, index);
    });
    StoreQuad(args.out, QuadAt(first, args.count - first), samples);
  });
}

}  // namespace

cudaError_t Launch(const Fill& args, const LaunchContext& context) {
  uint64_t pattern = args.pattern & (~uint64_t{0} >> (64 - 8 * args.width));
  for (int bits = 8 * args.width; bits < 64; bits *= 2) pattern |= pattern << bits;
  const int64_t bytes = args.count * args.width;
  return Start(FillBytes, ThreadForEach(CeilDiv(bytes, kPiece), context), context,
               static_cast<uint8_t*>(args.out), bytes, pattern);
}

cudaError_t Launch(const Generate& args, const LaunchContext& context) {
  return Start(GenerateSamples, ThreadForEach(CeilDiv(args.count, kQuad), context), context, args);
}

}  // namespace lossd::kernels::cuda
