// exp, log and tanh from correctly rounded operations alone, so that every backend gets the same
// bits. The polynomials are minimax fits of the relative error, rounded to float32 term by term.

#ifndef LOSSD_KERNELS_MATH_EXP_LOG_H_
#define LOSSD_KERNELS_MATH_EXP_LOG_H_

#include "kernels/math/lane.h"

namespace lossd::kernels {

// ln 2 in two parts. The first has 9 significant bits, so its product with an exponent is exact.
inline constexpr float kLn2High = 0.693359375F;
inline constexpr float kLn2Low = -2.12194440e-4F;

inline constexpr float kExpLowest = -87.0F;
inline constexpr float kExpHighest = 88.7228317F;  // The last float with a finite exp.

// Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
inline constexpr float kRounder = 12582912.0F;

// exp(x) = fraction * 2^n.
template <class V>
struct ExpFactors {
  V fraction;
  V shifted;  // n + rounder.
};

template <class V>
LOSSD_INLINE ExpFactors<V> FactorExp(V x, V rounder) {
  const V shifted = Fma(x, V(1.44269502F), rounder);
  const V n = shifted - rounder;
  const V r = Fma(n, V(-kLn2Low), Fma(n, V(-kLn2High), x));
  V p = 0.00138198258F;
  p = Fma(p, r, V(0.00836868677F));
  p = Fma(p, r, V(0.0416682772F));
  p = Fma(p, r, V(0.166665211F));
  p = Fma(p, r, V(0.49999994F));
  p = Fma(p, r, V(1.0F));
  return {Fma(p, r, V(1.0F)), shifted};
}

// Within 1 ulp from kExpLowest up, and +0 below.
template <class V>
LOSSD_INLINE V Exp(V x) {
  const ExpFactors<V> factors = FactorExp(x, V(kRounder));
  const V scaled = FromBits(ToBits(factors.fraction) + (ToBits(factors.shifted) << 23));
  const V flushed = Select(x < V(kExpLowest), V(0.0F), scaled);
  return Select(x <= V(kExpHighest), flushed, x + V(kInfinity));  // The sum keeps a NaN.
}

inline constexpr float kLeastNormal = 0x1p-126F;
inline constexpr float kExponentBias = 127.0F;

// Of a positive, finite, normal float, whose exponent is read with `bias`.
template <class V>
LOSSD_INLINE V LogOfNormal(V normal, V bias) {
  // Splits x into m * 2^e, with m in [sqrt(1/2), sqrt(2)).
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const auto bits = ToBits(normal) + (0x3f800000U - kSqrtHalf);
  const V e = SmallToFloat(bits >> 23) - bias;
  const V f = FromBits((bits & 0x7fffffU) + kSqrtHalf) - V(1.0F);
  V p = -0.0763643906F;
  p = Fma(p, f, V(0.127622172F));
  p = Fma(p, f, V(-0.131596103F));
  p = Fma(p, f, V(0.1420158F));
  p = Fma(p, f, V(-0.166234091F));
  p = Fma(p, f, V(0.200012416F));
  p = Fma(p, f, V(-0.250008196F));
  p = Fma(p, f, V(0.333333313F));
  p = Fma(p, f, V(-0.5F));
  return Fma(e, V(kLn2High), f + Fma(p, f * f, e * V(kLn2Low)));
}

// Within 1 ulp for every positive float, subnormals included.
template <class V>
LOSSD_INLINE V Log(V x) {
  const auto subnormal = x < V(kLeastNormal);
  const V value = LogOfNormal(Select(subnormal, x * V(0x1p23F), x),
                              Select(subnormal, V(kExponentBias + 23), V(kExponentBias)));
  const V not_positive = Select(x == V(0.0F), V(-kInfinity), V(FromBits(0x7fc00000U)));
  return Select(x > V(0.0F), Select(x < V(kInfinity), value, x), not_positive);
}

// Within 2 ulp for every float.
template <class V>
LOSSD_INLINE V Tanh(V x) {
  const V size = Abs(x);
  const V square = size * size;
  V p = -0.00570498453F;
  p = Fma(p, square, V(0.0206390843F));
  p = Fma(p, square, V(-0.0537397154F));
  p = Fma(p, square, V(0.133314416F));
  p = Fma(p, square, V(-0.333332807F));
  const V small = Fma(p * square, size, size);
  const V large = V(1.0F) - V(2.0F) / (Exp(size + size) + V(1.0F));
  return FromBits(ToBits(Select(size < V(0.625F), small, large)) | (ToBits(x) & 0x80000000U));
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_EXP_LOG_H_
