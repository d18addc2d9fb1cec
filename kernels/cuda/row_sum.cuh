// The order of kernels/reference/row_sum.h, across threads. Every thread of a warp must call these
// together, and each gets the result. Padding adds +0, which changes nothing, because a sum that
// starts at +0 never holds -0.

#ifndef LOSSD_KERNELS_CUDA_ROW_SUM_CUH_
#define LOSSD_KERNELS_CUDA_ROW_SUM_CUH_

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/quads.cuh"

namespace lossd::kernels::cuda {

// Of two threads that are `kDistance` apart, the lower gets the sum of their `first`, and the upper
// that of their `second`.
template <int kDistance>
LOSSD_DEVICE float ShareOut(float first, float second) {
  const bool is_upper = (threadIdx.x & kDistance) != 0;
  return (is_upper ? second : first) + Exchange<kDistance>(is_upper ? first : second);
}

// A tile's fold by halves: across the warp, and then over each thread's four lanes. The first two
// steps leave each thread one of the four to carry on, which saves most of the shuffles.
LOSSD_DEVICE float FoldByHalves(const Four<float>& lanes) {
  float sum = ShareOut<8>(ShareOut<16>(lanes[0], lanes[2]), ShareOut<16>(lanes[1], lanes[3]));
  sum += Exchange<4>(sum);
  sum += Exchange<2>(sum);
  sum += Exchange<1>(sum);
  sum += Exchange<16>(sum);
  return sum + Exchange<8>(sum);
}

struct Plus {
  LOSSD_DEVICE float operator()(float a, float b) const { return a + b; }
  static constexpr float kNeutral = 0.0F;
};

// Ignores NaNs, as the reference's comparison does.
struct Larger {
  LOSSD_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  static constexpr float kNeutral = -kInfinity;
};

// A tree of adjacent pairs over `kThreads` adjacent threads.
template <int kThreads, class Combine>
LOSSD_DEVICE float CombineThreads(float value, Combine combine) {
  if constexpr (kThreads > 1) {
    value = CombineThreads<kThreads / 2>(value, combine);
    value = combine(value, Exchange<kThreads / 2>(value));
  }
  return value;
}

// For each of `values`, a tree of adjacent pairs over the warps of a block that has no y.
template <int kMostWarps, int kCount, class Combine>
LOSSD_DEVICE void CombineWarps(float (&values)[kCount], Combine combine) {
  __shared__ float parts[kCount][kMostWarps];
  LOSSD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (Lane() == 0) parts[i][WarpInBlock()] = values[i];
  }
  __syncthreads();
  const unsigned warp = threadIdx.x % kMostWarps;
  const bool has_part = warp < blockDim.x / kWarp;
  LOSSD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    values[i] = CombineThreads<kMostWarps>(has_part ? parts[i][warp] : Combine::kNeutral, combine);
  }
  __syncthreads();  // The next call writes `parts` again.
}

// The least power of two of parts for each warp that covers `parts`. An aligned run of that many
// is a whole subtree of the pair tree, so a warp can sum it alone.
inline int64_t PartsPerWarp(int64_t parts, int warps) {
  int64_t each = 1;
  while (each * warps < parts) each *= 2;
  return each;
}

// PairTree for a warp: lane n holds the finished subtree of 2^n values, so none needs an array.
class WarpPairTree {
 public:
  LOSSD_DEVICE void Add(float value) {
    int level = 0;
    for (uint32_t carry = count_++; (carry & 1) != 0; carry >>= 1) {
      value = __shfl_sync(kWholeWarp, subtree_, level++) + value;
    }
    if (Lane() == level) subtree_ = value;
  }

  LOSSD_DEVICE float Total() const {
    float total = 0.0F;
    for (uint32_t levels = count_; levels != 0; levels &= levels - 1) {
      total = __shfl_sync(kWholeWarp, subtree_, __ffs(static_cast<int>(levels)) - 1) + total;
    }
    return total;
  }

 private:
  float subtree_ = 0.0F;
  uint32_t count_ = 0;
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_ROW_SUM_CUH_
