// The lane operations of kernels/math/lane.h, on a Highway vector.
//
// Files that include this are compiled once for each instruction set, into a namespace of that
// set's name. They must define nothing outside it, not even an instance of a std template: the
// linker could give that copy to code that runs on any processor. A test checks the symbols.

#ifndef LOSSD_KERNELS_CPU_VECTOR_H_
#define LOSSD_KERNELS_CPU_VECTOR_H_

#include <hwy/highway.h>

#include "kernels/math/exp_log.h"
#include "kernels/math/lane.h"

static_assert(HWY_TARGET == LOSSD_HIGHWAY_TARGET, "The compiler flags select another target.");

#if !HWY_NATIVE_FMA
#error "Without a fused multiply-add, the vector kernels would give other bits."
#endif

namespace lossd::kernels::LOSSD_ISA {

namespace hn = hwy::HWY_NAMESPACE;

// The vector forms below would hide the scalar ones.
using kernels::Both;
using kernels::Fma;
using kernels::FromBits;
using kernels::IsNumber;
using kernels::Log;
using kernels::Not;
using kernels::Select;
using kernels::SmallToFloat;
using kernels::Sqrt;
using kernels::ToBits;

using FloatTag = hn::ScalableTag<float>;
using BitsTag = hn::RebindToUnsigned<FloatTag>;

inline constexpr int kLanes = hn::MaxLanes(FloatTag());

struct Mask {
  hn::Mask<FloatTag> raw;
};

// Scalars convert implicitly, so that a formula reads the same for one lane and for many.
// NOLINTBEGIN(google-explicit-constructor)
struct Floats {
  Floats() = default;
  LOSSD_INLINE Floats(hn::Vec<FloatTag> vector) : raw(vector) {}
  LOSSD_INLINE Floats(float value) : raw(hn::Set(FloatTag(), value)) {}
  hn::Vec<FloatTag> raw;
};

struct Bits {
  Bits() = default;
  LOSSD_INLINE Bits(hn::Vec<BitsTag> vector) : raw(vector) {}
  LOSSD_INLINE Bits(uint32_t value) : raw(hn::Set(BitsTag(), value)) {}
  hn::Vec<BitsTag> raw;
};
// NOLINTEND(google-explicit-constructor)

LOSSD_INLINE Floats operator+(Floats a, Floats b) { return hn::Add(a.raw, b.raw); }
LOSSD_INLINE Floats operator-(Floats a, Floats b) { return hn::Sub(a.raw, b.raw); }
LOSSD_INLINE Floats operator*(Floats a, Floats b) { return hn::Mul(a.raw, b.raw); }
LOSSD_INLINE Floats operator/(Floats a, Floats b) { return hn::Div(a.raw, b.raw); }
LOSSD_INLINE Mask operator==(Floats a, Floats b) { return {hn::Eq(a.raw, b.raw)}; }
LOSSD_INLINE Mask operator<(Floats a, Floats b) { return {hn::Lt(a.raw, b.raw)}; }
LOSSD_INLINE Mask operator<=(Floats a, Floats b) { return {hn::Le(a.raw, b.raw)}; }
LOSSD_INLINE Mask operator>(Floats a, Floats b) { return {hn::Gt(a.raw, b.raw)}; }

LOSSD_INLINE Bits operator+(Bits a, Bits b) { return hn::Add(a.raw, b.raw); }
LOSSD_INLINE Bits operator*(Bits a, Bits b) { return hn::Mul(a.raw, b.raw); }
LOSSD_INLINE Bits operator&(Bits a, Bits b) { return hn::And(a.raw, b.raw); }
LOSSD_INLINE Bits operator|(Bits a, Bits b) { return hn::Or(a.raw, b.raw); }
LOSSD_INLINE Bits operator^(Bits a, Bits b) { return hn::Xor(a.raw, b.raw); }
LOSSD_INLINE Bits operator<<(Bits a, int shift) { return hn::ShiftLeftSame(a.raw, shift); }
LOSSD_INLINE Bits operator>>(Bits a, int shift) { return hn::ShiftRightSame(a.raw, shift); }
LOSSD_INLINE Mask SameBits(Bits a, Bits b) {
  return {hn::RebindMask(FloatTag(), hn::Eq(a.raw, b.raw))};
}

LOSSD_INLINE Bits ToBits(Floats x) { return hn::BitCast(BitsTag(), x.raw); }
LOSSD_INLINE Floats FromBits(Bits bits) { return hn::BitCast(FloatTag(), bits.raw); }
LOSSD_INLINE Floats Fma(Floats a, Floats b, Floats c) { return hn::MulAdd(a.raw, b.raw, c.raw); }
LOSSD_INLINE Floats Sqrt(Floats x) { return hn::Sqrt(x.raw); }
LOSSD_INLINE Floats Nearest(Floats x) { return hn::Round(x.raw); }
LOSSD_INLINE Floats Floor(Floats x) { return hn::Floor(x.raw); }
LOSSD_INLINE Floats Ceiling(Floats x) { return hn::Ceil(x.raw); }
LOSSD_INLINE Bits WholeToBits(Floats whole) {
  return hn::BitCast(BitsTag(), hn::ConvertInRangeTo(hn::RebindToSigned<FloatTag>(), whole.raw));
}
LOSSD_INLINE Floats Select(Mask condition, Floats yes, Floats no) {
  return hn::IfThenElse(condition.raw, yes.raw, no.raw);
}
LOSSD_INLINE Mask IsNumber(Floats x) { return {hn::Eq(x.raw, x.raw)}; }
LOSSD_INLINE Mask Both(Mask a, Mask b) { return {hn::And(a.raw, b.raw)}; }
LOSSD_INLINE Mask Not(Mask a) { return {hn::Not(a.raw)}; }
LOSSD_INLINE bool Any(Mask a) { return !hn::AllFalse(FloatTag(), a.raw); }
LOSSD_INLINE bool All(Mask a) { return hn::AllTrue(FloatTag(), a.raw); }

// `so_far` holds no NaN, and gets none.
LOSSD_INLINE Floats Larger(Floats so_far, Floats x) { return Select(x > so_far, x, so_far); }
LOSSD_INLINE float LargestLane(Floats x) { return hn::GetLane(hn::MaxOfLanes(FloatTag(), x.raw)); }

LOSSD_INLINE Floats SmallToFloat(Bits value) {
  return hn::ConvertTo(FloatTag(), hn::BitCast(hn::RebindToSigned<FloatTag>(), value.raw));
}

// The special cases are a long part of Log's chain, and few vectors have any.
template <class V>
LOSSD_INLINE V LogOfMostlyNormal(V x) {
  if (!All(Both(V(kLeastNormal) <= x, x < V(kInfinity)))) [[unlikely]]
    return kernels::Log<V>(x);
  return LogOfNormal(x, V(kExponentBias));
}

LOSSD_INLINE Floats Log(Floats x) { return LogOfMostlyNormal(x); }

// first, first + 1, ...
LOSSD_INLINE Bits Counting(uint32_t first) { return Bits(hn::Iota(BitsTag(), 0)) + first; }

// A whole vector of a loop over an array.
struct WholeVector {
  static LOSSD_INLINE Floats Load(const float* from) { return hn::LoadU(FloatTag(), from); }
  static LOSSD_INLINE void Store(Floats x, float* to) { hn::StoreU(x.raw, FloatTag(), to); }
  static LOSSD_INLINE Floats Pad(Floats x, float /*padding*/) { return x; }
};

// The loop's last, short vector. It touches no memory past `count`; lanes past it load as 0.
struct ShortVector {
  LOSSD_INLINE Floats Load(const float* from) const { return hn::LoadN(FloatTag(), from, count); }
  LOSSD_INLINE void Store(Floats x, float* to) const { hn::StoreN(x.raw, FloatTag(), to, count); }

  // Replaces the lanes past `count`.
  LOSSD_INLINE Floats Pad(Floats x, float padding) const {
    return Select({hn::FirstN(FloatTag(), count)}, x, padding);
  }

  int count;
};

// Calls body(i, vector) for each vector of `count` elements, `vector` being one of the two above.
template <class Body>
LOSSD_INLINE void ForEachVector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, WholeVector{});
  if (i < count) body(i, ShortVector{static_cast<int>(count - i)});
}

inline constexpr int kCacheLine = 64;

LOSSD_INLINE void PrefetchToL1(const void* address) { __builtin_prefetch(address, 0, 3); }
LOSSD_INLINE void PrefetchToL2(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace lossd::kernels::LOSSD_ISA

#endif  // LOSSD_KERNELS_CPU_VECTOR_H_
