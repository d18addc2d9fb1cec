// The operations that formulas are written in, for one lane. A formula is a template over its lane
// type: `float` here, or the vector of kernels/cpu/vector.h, which has the same operations.

#ifndef LOSSD_KERNELS_MATH_LANE_H_
#define LOSSD_KERNELS_MATH_LANE_H_

#include <cstdint>

// Always inlined: an out-of-line copy compiled for AVX-512 could be the one that the linker keeps.
#define LOSSD_INLINE inline __attribute__((always_inline))

namespace lossd::kernels {

inline constexpr float kInfinity = __builtin_huge_valf();

LOSSD_INLINE uint32_t ToBits(float x) { return __builtin_bit_cast(uint32_t, x); }
LOSSD_INLINE float FromBits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
LOSSD_INLINE float Fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
LOSSD_INLINE float Sqrt(float x) { return __builtin_sqrtf(x); }
LOSSD_INLINE float Select(bool condition, float yes, float no) { return condition ? yes : no; }
LOSSD_INLINE bool IsNumber(float x) { return __builtin_isnan(x) == 0; }
LOSSD_INLINE bool Both(bool a, bool b) { return a && b; }
LOSSD_INLINE bool Not(bool a) { return !a; }

// Exact for values below 2^24.
LOSSD_INLINE float SmallToFloat(uint32_t value) { return static_cast<float>(value); }

LOSSD_INLINE int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
LOSSD_INLINE int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_LANE_H_
