// The operations that formulas are written in, for one lane. A formula is a template over its lane
// type: `float` here, on the host and in CUDA, or the vector of kernels/cpu/vector.h.

#ifndef LOSSD_KERNELS_MATH_LANE_H_
#define LOSSD_KERNELS_MATH_LANE_H_

#include <cstdint>

#ifdef __CUDACC__
#define LOSSD_INLINE __host__ __device__ __forceinline__
#else
// Always inlined: an out-of-line copy compiled for AVX-512 could be the one that the linker keeps.
#define LOSSD_INLINE inline __attribute__((always_inline))
#endif

// Marks a lambda that must stay inside its loop, however large it is.
#define LOSSD_LOOP_BODY __attribute__((always_inline))

// Unrolls the next loop, whose count is a small constant.
#if defined(__CUDA_ARCH__)
#define LOSSD_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define LOSSD_UNROLL
#else
#define LOSSD_UNROLL _Pragma("GCC unroll 32")
#endif

namespace lossd::kernels {

inline constexpr float kInfinity = __builtin_huge_valf();

#ifdef __CUDA_ARCH__
LOSSD_INLINE uint32_t ToBits(float x) { return __float_as_uint(x); }
LOSSD_INLINE float FromBits(uint32_t bits) { return __uint_as_float(bits); }
LOSSD_INLINE float Fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
LOSSD_INLINE float Sqrt(float x) { return __fsqrt_rn(x); }
LOSSD_INLINE bool IsNumber(float x) { return x == x; }
#else
LOSSD_INLINE uint32_t ToBits(float x) { return __builtin_bit_cast(uint32_t, x); }
LOSSD_INLINE float FromBits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
LOSSD_INLINE float Fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
LOSSD_INLINE float Sqrt(float x) { return __builtin_sqrtf(x); }
LOSSD_INLINE bool IsNumber(float x) { return __builtin_isnan(x) == 0; }
#endif

LOSSD_INLINE float Select(bool condition, float yes, float no) { return condition ? yes : no; }
LOSSD_INLINE bool Both(bool a, bool b) { return a && b; }
LOSSD_INLINE bool Not(bool a) { return !a; }

// Exact for values below 2^24.
LOSSD_INLINE float SmallToFloat(uint32_t value) { return static_cast<float>(value); }

template <class V>
LOSSD_INLINE V Abs(V x) {
  return FromBits(ToBits(x) & 0x7fffffffU);
}

// A zero and a NaN stay as they are.
template <class V>
LOSSD_INLINE V Sign(V x) {
  return Select(x > V(0.0F), V(1.0F), Select(x < V(0.0F), V(-1.0F), x));
}

LOSSD_INLINE int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
LOSSD_INLINE int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The last of 0..count-1 at which `holds`, which is true of a first run of them. 0 is not asked.
template <class Holds>
LOSSD_INLINE int64_t LastThat(int64_t count, Holds holds) {
  int64_t last = 0;
  for (; count > 1; count -= count / 2) {
    if (holds(last + count / 2)) last += count / 2;
  }
  return last;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_LANE_H_
