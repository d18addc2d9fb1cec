// Instructions that C++ cannot ask for, or only with moves between float and integer registers.

#ifndef LOSSD_KERNELS_CUDA_PTX_CUH_
#define LOSSD_KERNELS_CUDA_PTX_CUH_

#include "kernels/cuda/grid.cuh"

namespace lossd::kernels::cuda {

// The value of the thread whose lane differs in the bits of `distance`. For a whole warp.
__device__ float Exchange(float value, int distance);
template <int kDistance>
__device__ float Exchange(float value);

// The float whose exponent field is the low bits of `bits`.
__device__ float PowerFromLowBits(float bits);

// Fma(a, b, sum), or just `sum` if x < least.
__device__ float FmaUnlessBelow(float a, float b, float sum, float x, float least);

// The two bfloat16 of a word.
__device__ float LowBfloat16(uint32_t pair);
__device__ float HighBfloat16(uint32_t pair);

// Rounds two floats, of which a NaN must be canonical.
__device__ uint32_t PackBfloat16(float low, float high);

// Rounds two floats. A NaN stays one, of any bits.
__device__ uint32_t PackFloat16(float low, float high);

// An address in global memory, which the compiler must then step from. It would otherwise work
// each nearby address out afresh, in 64 bits.
template <class T>
__device__ T* Anchored(T* address);

#ifdef __CUDACC__  // A linter that reads plain C++ does not know these constraints.

LOSSD_DEVICE float Exchange(float value, int distance) {
  float other = 0.0F;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "r"(distance));
  return other;
}

template <int kDistance>
LOSSD_DEVICE float Exchange(float value) {
  float other = 0.0F;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "n"(kDistance));
  return other;
}

LOSSD_DEVICE float PowerFromLowBits(float bits) {
  float power = 0.0F;
  asm("shl.b32 %0, %1, 23;" : "=f"(power) : "f"(bits));
  return power;
}

LOSSD_DEVICE float FmaUnlessBelow(float a, float b, float sum, float x, float least) {
  asm("{\n\t.reg .pred %%adds<1>;\n\t"
      "setp.geu.f32 %%adds0, %3, %4;\n\t"
      "@%%adds0 fma.rn.f32 %0, %1, %2, %0;\n\t}"
      : "+f"(sum)
      : "f"(a), "f"(b), "f"(x), "f"(least));
  return sum;
}

LOSSD_DEVICE float LowBfloat16(uint32_t pair) {
  float low = 0.0F;
  asm("shl.b32 %0, %1, 16;" : "=f"(low) : "r"(pair));
  return low;
}

LOSSD_DEVICE float HighBfloat16(uint32_t pair) {
  float high = 0.0F;
  asm("and.b32 %0, %1, 0xffff0000;" : "=f"(high) : "r"(pair));
  return high;
}

// The instruction for this needs sm_80. Both halves are rounded at once: up, if the top bit of
// what is cut off is set, and either another of its bits is or what stays is odd.
LOSSD_DEVICE uint32_t PackBfloat16(float low, float high) {
  uint32_t stays = 0;
  uint32_t cut = 0;
  asm("prmt.b32 %0, %1, %2, 0x7632;" : "=r"(stays) : "f"(low), "f"(high));
  asm("prmt.b32 %0, %1, %2, 0x5410;" : "=r"(cut) : "f"(low), "f"(high));
  uint32_t rest = 0;  // cut & 0x7fff | stays & 1, in each half.
  asm("lop3.b32 %0, %1, 0x7fff7fff, %2, 0xea;" : "=r"(rest) : "r"(cut), "r"(stays & 0x10001));
  uint32_t up = 0;  // cut & 0x8000 & (rest + 0x7fff), whose top bit is set unless `rest` is 0.
  asm("lop3.b32 %0, %1, 0x80008000, %2, 0x80;" : "=r"(up) : "r"(cut), "r"(rest + 0x7fff7fff));
  return stays + (up >> 15);
}

LOSSD_DEVICE uint32_t PackFloat16(float low, float high) {
  uint16_t halves[2] = {};
  uint32_t pair = 0;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[0]) : "f"(low));
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[1]) : "f"(high));
  asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(halves[0]), "h"(halves[1]));
  return pair;
}

template <class T>
LOSSD_DEVICE T* Anchored(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

#endif

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_PTX_CUH_
