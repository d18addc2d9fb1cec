// How work is spread over a grid. Most grids are capped and their kernels loop, so any 64-bit count
// fits.

#ifndef LOSSD_KERNELS_CUDA_GRID_CUH_
#define LOSSD_KERNELS_CUDA_GRID_CUH_

#include <type_traits>

#include "kernels/cuda/launch.h"
#include "kernels/math/lane.h"

#define LOSSD_DEVICE __device__ __forceinline__

namespace lossd::kernels::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;

// Of a block, unless its kernel has a reason for another size.
inline constexpr int kBlockThreads = 128;
inline constexpr int kBlockWarps = kBlockThreads / kWarp;

inline constexpr int64_t kMostBlocksInY = 65535;

struct Grid {
  dim3 blocks;
  dim3 threads = kBlockThreads;
  size_t shared_bytes = 0;
};

// Several times what a GPU holds at once, so that blocks which end late leave little of it idle.
inline unsigned BlocksFor(int64_t count, int64_t per_block, const LaunchContext& context) {
  return Least(CeilDiv(count, per_block), context.multiprocessors * int64_t{128});
}

inline Grid ThreadForEach(int64_t count, const LaunchContext& context) {
  return {BlocksFor(count, kBlockThreads, context)};
}

inline Grid WarpForEach(int64_t count, const LaunchContext& context) {
  return {BlocksFor(count, kBlockWarps, context)};
}

// An empty grid, which CUDA would refuse, does nothing.
template <class... Parameters>
cudaError_t Start(void (*kernel)(Parameters...), Grid grid, const LaunchContext& context,
                  std::type_identity_t<Parameters>... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return cudaSuccess;
  void* addresses[] = {static_cast<void*>(&arguments)...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid.blocks, grid.threads,
                          addresses, grid.shared_bytes, context.stream);
}

// These two need a block whose x is whole warps, or that has no y.
LOSSD_DEVICE int Lane() { return static_cast<int>(threadIdx.x % kWarp); }
LOSSD_DEVICE int WarpInBlock() { return static_cast<int>(threadIdx.x / kWarp); }

// Calls body(0) to body(kCount - 1), so that arrays which it indexes stay in registers.
template <int kCount, class Body>
LOSSD_DEVICE void Unrolled(Body body) {
  LOSSD_UNROLL
  for (int i = 0; i < kCount; ++i) body(i);
}

// The loop of a kernel started with ThreadForEach.
template <class Body>
LOSSD_DEVICE void ThreadLoop(int64_t count, Body body) {
  const int64_t step = int64_t{gridDim.x} * kBlockThreads;
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; i < count; i += step) body(i);
}

// The loop of a kernel started with WarpForEach. A warp's threads get the same index.
template <class Body>
LOSSD_DEVICE void WarpLoop(int64_t count, Body body) {
  const int64_t step = int64_t{gridDim.x} * kBlockWarps;
  for (int64_t i = int64_t{blockIdx.x} * kBlockWarps + WarpInBlock(); i < count; i += step) body(i);
}

// Integer atomics give the same result in any order.
// NOLINTBEGIN(google-runtime-int): CUDA declares them with these types.
LOSSD_DEVICE void LowerTo(int64_t* least, int64_t value) {
  atomicMin(reinterpret_cast<long long*>(least), value);
}
LOSSD_DEVICE void Increment(int64_t* count, unsigned by = 1) {
  atomicAdd(reinterpret_cast<unsigned long long*>(count), by);
}
// NOLINTEND(google-runtime-int)

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_GRID_CUH_
