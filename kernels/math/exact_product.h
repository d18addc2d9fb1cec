// Products whose sums are exact, and so need no order.
//
// Each line of an operand's segment is scaled to a Euclidean length of at most 4,000, and rounded
// to integers that float16 holds. Rounding adds less than 66 to that length. So by Cauchy-Schwarz
// any partial sum of a dot product is an integer below 4,066^2 < 2^24, which float32 holds: a
// tensor core, a 16-bit integer dot instruction and an fma chain all give the same number.
//
// A line takes three passes: its largest magnitude, its squares, and then its integers. `V` is a
// lane type, whose lanes may be of one line or of several.

#ifndef LOSSD_KERNELS_MATH_EXACT_PRODUCT_H_
#define LOSSD_KERNELS_MATH_EXACT_PRODUCT_H_

#include "kernels/math/lane.h"

namespace lossd::kernels {

LOSSD_INLINE float Nearest(float x) { return __builtin_rintf(x); }
LOSSD_INLINE float Floor(float x) { return __builtin_floorf(x); }
LOSSD_INLINE float Ceiling(float x) { return __builtin_ceilf(x); }
LOSSD_INLINE uint32_t WholeToBits(float whole) { return static_cast<uint32_t>(whole); }

// Magnitudes are in the order of their bits, and a NaN's are above all others.
template <class V>
LOSSD_INLINE auto MagnitudeBits(V x) {
  return ToBits(x) & 0x7fffffffU;
}

// The power of two that brings a line's largest magnitude into [256, 512).
template <class V>
class Magnifier {
 public:
  LOSSD_INLINE explicit Magnifier(V largest) {
    constexpr float kLeast = 0x1p-100F;  // Keeps every factor and step a normal float.
    const V power = FromBits(ToBits(Select(largest < V(kLeast), V(kLeast), largest)) & 0x7f800000U);
    factor_ = V(256.0F) / power;  // 0 for a line that is not finite.
    inverse_ = Select(power < V(kInfinity), power * V(0x1p-8F), V(FromBits(0x7fc00000U)));
  }

  LOSSD_INLINE auto is_finite() const { return factor_ > V(0.0F); }

  // A line that is not finite becomes zeros, and gets a step that is NaN.
  LOSSD_INLINE V operator()(V x) const { return Select(is_finite(), OfFinite(x), V(0.0F)); }
  LOSSD_INLINE V OfFinite(V x) const { return x * factor_; }
  LOSSD_INLINE V inverse() const { return inverse_; }

 private:
  V factor_;
  V inverse_;
};

// A bound on a magnified element's square. A line's add up to at most 2^30, in any order.
template <class V>
LOSSD_INLINE auto SquareBound(V magnified) {
  const V ceiling = Ceiling(Abs(magnified));
  return WholeToBits(ceiling * ceiling);
}

template <class V>
class Rounder {
 public:
  using Bits = decltype(ToBits(V()));

  LOSSD_INLINE Rounder(const Magnifier<V>& magnifier, Bits squares) : squares_(squares) {
    const V length = Sqrt(SmallToFloat(squares));
    gain_ = V(4000.0F) / Select(length < V(1.0F), V(1.0F), length);
    step_ = magnifier.inverse() / gain_;
  }

  // The line stands for its integers times this.
  LOSSD_INLINE V step() const { return step_; }

  // Of a magnified element. Above 2,048, float16 must then round these to even integers.
  LOSSD_INLINE V Round(V magnified) const { return Nearest(magnified * gain_); }

  // Rounding to nearest would erase a long tail of small probabilities. This keeps it on average,
  // and leaves zeros as they are. Its seed is the line's content, not the line's place.
  LOSSD_INLINE V Dither(V magnified, Bits position) const {
    constexpr uint32_t kGolden = 0x9e3779b9;  // 2^32 over the golden ratio.
    const V offset = FromBits(((squares_ + position) * kGolden) >> 9 | 0x3f800000U) - V(1.0F);
    return Floor(magnified * gain_ + offset);
  }

 private:
  Bits squares_;
  V gain_;
  V step_;
};

// What float16 makes of an integer below 4,096.
template <class V>
LOSSD_INLINE V AsFloat16Holds(V integer) {
  return Select(Abs(integer) > V(2048.0F), Nearest(integer * V(0.5F)) * V(2.0F), integer);
}

// What a first slice leaves for a second.
template <class V>
LOSSD_INLINE V Remainder(V x, V integer, V step) {
  return x - integer * step;
}

template <class V>
LOSSD_INLINE V Scaled(V sum, V left_step, V right_step) {
  return sum * left_step * right_step;
}

// Hides the sign that a tensor core gives to a zero.
template <class V>
LOSSD_INLINE V FromZero(V x) {
  return V(0.0F) + x;
}

// One output, where scaled(a, b) is that of the left operand's slice a and the right's slice b.
template <class V, class ScaledSum>
LOSSD_INLINE V SumOfSlices(int slices, ScaledSum scaled) {
  if (slices == 1) return FromZero<V>(scaled(0, 0));
  return FromZero<V>(scaled(0, 0) + (scaled(0, 1) + scaled(1, 0)));
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_EXACT_PRODUCT_H_
