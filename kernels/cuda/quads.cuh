// A thread moves floats four at a time: in one access of 16 bytes (8 for a 16-bit type) where they
// are adjacent and aligned, and one by one at the edges.

#ifndef LOSSD_KERNELS_CUDA_QUADS_CUH_
#define LOSSD_KERNELS_CUDA_QUADS_CUH_

#include "kernels/cuda/grid.cuh"
#include "kernels/math/rounding.h"
#include "kernels/primitives.h"

namespace lossd::kernels::cuda {

inline constexpr int kQuad = 4;

LOSSD_INLINE int64_t WholeQuads(int64_t count) { return CeilDiv(count, kQuad) * kQuad; }

template <class T>
struct alignas(kQuad * sizeof(T)) Four {
  LOSSD_DEVICE T& operator[](int c) { return values[c]; }
  LOSSD_DEVICE T operator[](int c) const { return values[c]; }

  T values[kQuad];
};

// From an aligned address. Copying a struct would have the compiler carry the floats as integers.
LOSSD_DEVICE Four<float> LoadFour(const float* from) {
  const float4 quad = *reinterpret_cast<const float4*>(from);
  return {quad.x, quad.y, quad.z, quad.w};
}

// Four positions, from `first` on, in a run of `count` elements. Those outside the run are absent.
struct Quad {
  LOSSD_DEVICE int Position(int c) const { return first + c; }
  LOSSD_DEVICE bool Has(int c) const {
    return static_cast<unsigned>(Position(c)) < static_cast<unsigned>(count);
  }

  template <class T>
  LOSSD_DEVICE T* Address(T* data, int c) const {
    return data + start + c * stride;
  }

  template <class T>
  LOSSD_DEVICE bool IsOneAccess(const T* data) const {
    return first >= 0 && first + kQuad <= count && stride == 1 &&
           reinterpret_cast<uintptr_t>(data + start) % sizeof(Four<T>) == 0;
  }

  int64_t start;  // The element at position `first`.
  int first;
  int count;
  int64_t stride = 1;
};

// The quad at `start`, where `left` elements remain. That may be more than four, or negative.
LOSSD_DEVICE Quad QuadAt(int64_t start, int64_t left, int64_t stride = 1) {
  return {start, 0, left < 0 ? 0 : static_cast<int>(Least(left, kQuad)), stride};
}

template <class Body>
LOSSD_DEVICE void ForEachOfFour(Body body) {
  LOSSD_UNROLL
  for (int c = 0; c < kQuad; ++c) body(c);
}

// Bits as they were loaded: four floats, or four halves in the first two words.
using Fetched = Four<uint32_t>;

LOSSD_DEVICE bool IsHalf(DType type) { return type == DType::kBfloat16 || type == DType::kFloat16; }

LOSSD_DEVICE uint32_t RoundToHalf(DType type, float x) {
  return type == DType::kBfloat16 ? RoundToBfloat16(x) : RoundToFloat16(x);
}

LOSSD_DEVICE Fetched FetchWords(const uint32_t* data, const Quad& quad, uint32_t absent) {
  if (quad.IsOneAccess(data)) {
    return *reinterpret_cast<const Fetched*>(data + quad.start);
  }
  Fetched words;
  ForEachOfFour([&](int c) { words[c] = quad.Has(c) ? *quad.Address(data, c) : absent; });
  return words;
}

LOSSD_DEVICE Fetched FetchHalves(const uint16_t* data, const Quad& quad, uint32_t absent) {
  if (quad.IsOneAccess(data)) {
    const uint2 pairs = *reinterpret_cast<const uint2*>(data + quad.start);
    return {pairs.x, pairs.y};
  }
  Fetched halves;
  ForEachOfFour([&](int c) { halves[c] = quad.Has(c) ? *quad.Address(data, c) : absent; });
  return {halves[0] | halves[1] << 16, halves[2] | halves[3] << 16};
}

// Starts a load. A thread waits only when it uses the bits, so fetch all that is needed before
// widening any. `absent` must be exact in every type.
LOSSD_DEVICE Fetched Fetch(FloatsIn in, const Quad& quad, float absent = 0.0F) {
  if (in.type == DType::kFloat32) {
    return FetchWords(static_cast<const uint32_t*>(in.data), quad, ToBits(absent));
  }
  if (IsHalf(in.type)) {
    return FetchHalves(static_cast<const uint16_t*>(in.data), quad, RoundToHalf(in.type, absent));
  }
  const auto* const doubles = static_cast<const double*>(in.data);
  Fetched words;
  ForEachOfFour([&](int c) {
    words[c] = ToBits(quad.Has(c) ? static_cast<float>(*quad.Address(doubles, c)) : absent);
  });
  return words;
}

LOSSD_DEVICE Four<float> Widen(DType type, const Fetched& words) {
  const auto half = [&](int c) { return static_cast<uint16_t>(words[c / 2] >> (c % 2 * 16)); };
  Four<float> values;
  if (type == DType::kBfloat16) {
    ForEachOfFour([&](int c) { values[c] = FromBfloat16(half(c)); });
  } else if (type == DType::kFloat16) {
    ForEachOfFour([&](int c) { values[c] = FromFloat16(half(c)); });
  } else {
    ForEachOfFour([&](int c) { values[c] = FromBits(words[c]); });
  }
  return values;
}

// With a plain store, nvcc merges this path with that for edges, and stores element by element.
LOSSD_DEVICE void StoreInOneAccess(uint32_t* to, const Four<uint32_t>& words) {
  __stwb(reinterpret_cast<uint4*>(to), {words[0], words[1], words[2], words[3]});
}
LOSSD_DEVICE void StoreInOneAccess(uint16_t* to, const Four<uint16_t>& halves) {
  __stwb(reinterpret_cast<ushort4*>(to), {halves[0], halves[1], halves[2], halves[3]});
}

template <class T>
LOSSD_DEVICE void StoreBits(T* data, const Quad& quad, const Four<T>& bits) {
  if (quad.IsOneAccess(data)) return StoreInOneAccess(data + quad.start, bits);
  ForEachOfFour([&](int c) {
    if (quad.Has(c)) *quad.Address(data, c) = bits[c];
  });
}

// Does nothing for an optional output that is not wanted.
LOSSD_DEVICE void StoreQuad(FloatsOut out, const Quad& quad, const Four<float>& values) {
  if (out.data == nullptr) return;
  if (out.type == DType::kFloat32) {
    Four<uint32_t> words;
    ForEachOfFour([&](int c) { words[c] = ToBits(Canonical(values[c])); });
    return StoreBits(static_cast<uint32_t*>(out.data), quad, words);
  }
  Four<uint16_t> halves;
  if (out.type == DType::kBfloat16) {
    ForEachOfFour([&](int c) { halves[c] = RoundToBfloat16(values[c]); });
  } else {
    ForEachOfFour([&](int c) { halves[c] = RoundToFloat16(values[c]); });
  }
  StoreBits(static_cast<uint16_t*>(out.data), quad, halves);
}

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_QUADS_CUH_
