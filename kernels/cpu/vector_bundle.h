// Several vectors as one lane type. A formula with exp or log is a longer chain than the processor
// looks ahead, so on one vector it waits. On a bundle, the chains' instructions alternate.

#ifndef LOSSD_KERNELS_CPU_VECTOR_BUNDLE_H_
#define LOSSD_KERNELS_CPU_VECTOR_BUNDLE_H_

#include "kernels/cpu/vector.h"

namespace lossd::kernels::LOSSD_ISA {

inline constexpr int kBundleVectors = 4;
inline constexpr int kBundleLanes = kBundleVectors * kLanes;

template <class V>
struct Bundle {
  Bundle() = default;
  template <class Scalar>
  LOSSD_INLINE Bundle(Scalar value) {  // NOLINT(google-explicit-constructor): as for one vector.
    LOSSD_UNROLL
    for (V& part : parts) part = value;
  }

  V parts[kBundleVectors];
};

using FloatBundle = Bundle<Floats>;
using BitsBundle = Bundle<Bits>;
using MaskBundle = Bundle<Mask>;

// The bundle of part(0), part(1), ...
template <class Part>
LOSSD_INLINE auto BundleOf(Part part) {
  Bundle<decltype(part(0))> bundle;
  LOSSD_UNROLL
  for (int v = 0; v < kBundleVectors; ++v) bundle.parts[v] = part(v);
  return bundle;
}

// The bundle of `expression`, for each vector `v`.
#define LOSSD_EACH(expression) BundleOf([&](int v) LOSSD_LOOP_BODY { return expression; })
#define LOSSD_UNARY(function, In) \
  LOSSD_INLINE auto function(In a) { return LOSSD_EACH(function(a.parts[v])); }
#define LOSSD_BINARY(function, In) \
  LOSSD_INLINE auto function(In a, In b) { return LOSSD_EACH(function(a.parts[v], b.parts[v])); }

LOSSD_BINARY(operator+, FloatBundle)
LOSSD_BINARY(operator-, FloatBundle)
LOSSD_BINARY(operator*, FloatBundle)
LOSSD_BINARY(operator/, FloatBundle)
LOSSD_BINARY(operator==, FloatBundle)
LOSSD_BINARY(operator<, FloatBundle)
LOSSD_BINARY(operator<=, FloatBundle)
LOSSD_BINARY(operator>, FloatBundle)
LOSSD_BINARY(operator+, BitsBundle)
LOSSD_BINARY(operator&, BitsBundle)
LOSSD_BINARY(Both, MaskBundle)
LOSSD_UNARY(ToBits, FloatBundle)
LOSSD_UNARY(FromBits, BitsBundle)
LOSSD_UNARY(SmallToFloat, BitsBundle)
LOSSD_UNARY(IsNumber, FloatBundle)
LOSSD_UNARY(Not, MaskBundle)

LOSSD_INLINE auto operator<<(BitsBundle a, int shift) { return LOSSD_EACH(a.parts[v] << shift); }
LOSSD_INLINE auto operator>>(BitsBundle a, int shift) { return LOSSD_EACH(a.parts[v] >> shift); }

LOSSD_INLINE auto Fma(FloatBundle a, FloatBundle b, FloatBundle c) {
  return LOSSD_EACH(Fma(a.parts[v], b.parts[v], c.parts[v]));
}

LOSSD_INLINE auto Select(MaskBundle condition, FloatBundle yes, FloatBundle no) {
  return LOSSD_EACH(Select(condition.parts[v], yes.parts[v], no.parts[v]));
}

LOSSD_INLINE auto LoadBundle(const float* from) {
  return LOSSD_EACH(WholeVector::Load(from + v * kLanes));
}

#undef LOSSD_BINARY
#undef LOSSD_UNARY
#undef LOSSD_EACH

LOSSD_INLINE void PrefetchBundle(const float* from) {
  LOSSD_UNROLL
  for (size_t i = 0; i < kBundleLanes; i += kCacheLine / sizeof(float)) PrefetchToL1(from + i);
}

LOSSD_INLINE void StoreBundle(FloatBundle x, float* to) {
  LOSSD_UNROLL
  for (int v = 0; v < kBundleVectors; ++v) WholeVector::Store(x.parts[v], to + v * kLanes);
}

// Past the caches, to an aligned address. Other threads see it after hwy::FlushStream.
LOSSD_INLINE void StreamBundle(FloatBundle x, float* to) {
  LOSSD_UNROLL
  for (int v = 0; v < kBundleVectors; ++v) hn::Stream(x.parts[v].raw, FloatTag(), to + v * kLanes);
}

LOSSD_INLINE bool Any(MaskBundle a) {
  Mask any = a.parts[0];
  LOSSD_UNROLL
  for (const Mask& part : a.parts) any.raw = hn::Or(any.raw, part.raw);
  return Any(any);
}

LOSSD_INLINE bool All(MaskBundle a) {
  Mask all = a.parts[0];
  LOSSD_UNROLL
  for (const Mask& part : a.parts) all = Both(all, part);
  return All(all);
}

LOSSD_INLINE FloatBundle Log(FloatBundle x) { return LogOfMostlyNormal(x); }

}  // namespace lossd::kernels::LOSSD_ISA

#endif  // LOSSD_KERNELS_CPU_VECTOR_BUNDLE_H_
