// A tile of a row in the registers of adjacent threads. A warp holds a whole tile, at eight quads
// for each thread; fewer threads, or fewer quads, hold a row that is short enough.
//
// A row of odd length starts between 16-byte boundaries. Its quads are then shifted back onto the
// boundaries, and the first thread's leading elements wrap around to the tile's end. That rotates
// the 128 lanes of a row sum, and a fold by halves pairs the same lanes under any rotation.

#ifndef LOSSD_KERNELS_CUDA_TILE_CUH_
#define LOSSD_KERNELS_CUDA_TILE_CUH_

#include <array>

#include "kernels/cuda/row_sum.cuh"

namespace lossd::kernels::cuda {

inline constexpr int kMostQuads = kTile / kWarp / kQuad;

// A thread's `kQuads` quads of the lanes of a tile's sum.
template <int kThreads, int kQuads>
class LaneSums {
 public:
  LOSSD_DEVICE void Add(int q, int c, float value, bool wraps) {
    if (wraps) wrapped_[c] = value;
    sums_[q % kQuads][c] += wraps ? 0.0F : value;
  }

  LOSSD_DEVICE float Total() {
    ForEachOfFour([&](int c) { sums_[0][c] += wrapped_[c]; });
    LOSSD_UNROLL
    for (int half = kQuads / 2; half > 0; half /= 2) {
      LOSSD_UNROLL
      for (int q = 0; q < half; ++q) {
        ForEachOfFour([&](int c) { sums_[q][c] += sums_[q + half][c]; });
      }
    }
    return FoldByHalves<kThreads>(sums_[0]);
  }

 private:
  Four<float> sums_[kQuads] = {};
  Four<float> wrapped_ = {};  // These are the last of their lanes.
};

template <int kThreads, int kQuads = kMostQuads>
class Tile {
 public:
  using Values = Four<float>[kQuads];

  static constexpr int kStep = kThreads * kQuad;
  static constexpr int kLength = kStep * kQuads;

  // The first kLength of `left` elements, which lie from `origin` on at `stride`.
  LOSSD_DEVICE Tile(int64_t origin, int64_t left, int64_t stride = 1)
      : origin_(origin),
        stride_(stride),
        count_(left < 0 ? 0 : static_cast<int>(Least(left, kLength))),
        first_(static_cast<int>(threadIdx.x % kThreads * kQuad) -
               (stride == 1 ? static_cast<int>(origin & (kQuad - 1)) : 0)) {}

  // The same positions in the same registers, of adjacent elements from `origin` on.
  LOSSD_DEVICE Tile MovedTo(int64_t origin) const {
    Tile moved = *this;
    moved.origin_ = origin;
    moved.stride_ = 1;
    return moved;
  }

  LOSSD_DEVICE int Position(int q, int c) const {
    return q == 0 ? (first_ + c) & (kLength - 1) : first_ + q * kStep + c;
  }

  LOSSD_DEVICE bool Has(int q, int c) const {
    return q == 0 ? Position(q, c) < count_ : q * kStep + c < Reach();
  }

  // Whether a position of the tile is one of this thread's.
  LOSSD_DEVICE bool Holds(int position) const {
    return ((position - first_) & (kStep - 1)) < kQuad;
  }

  // Calls body(q, c) for each element of the quads in use. Some of those may be absent.
  template <class Body>
  LOSSD_DEVICE void ForEach(Body body) const {
    LOSSD_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      if (q * kStep >= Reach()) return;
      ForEachOfFour([&](int c) { body(q, c); });
    }
  }

  // Tests the type and the alignment once for all the quads. `absent` must be exact in every type.
  LOSSD_DEVICE void Load(FloatsIn in, Values& values, float absent = 0.0F) const {
    if (in.type == DType::kFloat32) {
      Fetch(static_cast<const float*>(in.data), values, absent);
    } else if (in.type == DType::kFloat64) {
      Fetch(static_cast<const double*>(in.data), values, absent);
    } else {
      Bits halves;
      Fetch(static_cast<const uint16_t*>(in.data), halves, RoundToHalf(in.type, absent));
      if (in.type == DType::kBfloat16) {
        ForAll([&](int q, int c) { values[q][c] = FromBfloat16(halves[q][c]); });
      } else {
        ForAll([&](int q, int c) { values[q][c] = FromFloat16(halves[q][c]); });
      }
    }
  }

  // Sets each element to value(q, c).
  template <class Value>
  LOSSD_DEVICE void Assign(Values& values, Value value) const {
    // A register that only some paths write would stay taken through the whole kernel.
    ForAll([&](int q, int c) { values[q][c] = 0.0F; });
    ForEach([&](int q, int c) { values[q][c] = value(q, c); });
  }

  LOSSD_DEVICE void ZeroAbsent(Values& values) const {
    if (count_ == kLength) return;
    ForEach([&](int q, int c) { values[q][c] = Has(q, c) ? values[q][c] : 0.0F; });
  }

  // Does nothing for an optional output that is not wanted.
  LOSSD_DEVICE void Store(FloatsOut out, const Values& values) const {
    if (out.data == nullptr) return;
    Bits bits;  // Written whole, as in Assign.
    ForAll([&](int q, int c) { bits[q][c] = ToBits(values[q][c]); });
    if (out.type == DType::kFloat32) {
      ForEach([&](int q, int c) { bits[q][c] = ToBits(Canonical(values[q][c])); });
      return Put(static_cast<uint32_t*>(out.data), bits);
    }
    if (out.type == DType::kBfloat16) {
      ForEach([&](int q, int c) { bits[q][c] = RoundToBfloat16(values[q][c]); });
    } else {
      ForEach([&](int q, int c) { bits[q][c] = RoundToFloat16(values[q][c]); });
    }
    Put(static_cast<uint16_t*>(out.data), bits);
  }

  // The tile's sum of each term(q, c), which must be a zero for an absent element. Terms that are
  // summed together share what they both compute.
  template <class... Terms>
  LOSSD_DEVICE std::array<float, sizeof...(Terms)> Sums(Terms... terms) const {
    // Lanes past the end of a short tile would hold +0.
    constexpr int kLanes = kLength < kSumLanes ? kLength : kSumLanes;
    LaneSums<kThreads, kLanes / kStep> lanes[sizeof...(Terms)];
    ForEach([&](int q, int c) {
      int n = 0;
      (lanes[n++].Add(q, c, terms(q, c), Wraps(q, c)), ...);
    });
    int n = 0;
    return {(static_cast<void>(terms), lanes[n++].Total())...};
  }

  template <class Term>
  LOSSD_DEVICE float Sum(Term term) const {
    return Sums(term)[0];
  }

 private:
  using Bits = Four<uint32_t>[kQuads];  // A word for each element, even of 16 bits.

  // Unrolled, so that arrays indexed by the quad stay in registers.
  template <class Body>
  static LOSSD_DEVICE void ForAll(Body body) {
    LOSSD_UNROLL
    for (int q = 0; q < kQuads; ++q) ForEachOfFour([&](int c) { body(q, c); });
  }

  LOSSD_DEVICE bool Wraps(int q, int c) const { return q == 0 && first_ + c < 0; }

  // From this thread's first position to the tile's end.
  LOSSD_DEVICE int Reach() const { return count_ - first_; }

  // Whether the whole quads from `start`, this thread's first position, are one access each.
  template <class T>
  LOSSD_DEVICE bool MovesQuads(const T* start) const {
    return sizeof(T) <= sizeof(float) && stride_ == 1 &&
           reinterpret_cast<uintptr_t>(start) % sizeof(Four<T>) == 0;
  }

  LOSSD_DEVICE bool IsWhole(int q) const { return !Wraps(q, 0) && q * kStep + kQuad <= Reach(); }

  // Calls move(q, c, address) for the elements that are not moved in quads.
  template <class T, class Move>
  LOSSD_DEVICE void ForEachSingle(T* start, Move move) const {
    const bool in_quads = MovesQuads(start);
    const bool ends_whole = in_quads && (count_ == kLength || Reach() % kQuad == 0);
    LOSSD_UNROLL
    for (int q = 0; q < kQuads; ++q, start += kStep * stride_) {
      if (q > 0 && (ends_whole || q * kStep >= Reach())) return;
      if (in_quads && IsWhole(q)) continue;
      T* address = start;
      ForEachOfFour([&](int c) {
        if (Has(q, c)) move(q, c, address + (Wraps(q, c) ? kLength : 0));
        address += stride_;
      });
    }
  }

  // The quads' loads all start before any is used, so that they wait together.
  template <class T, class Word>
  LOSSD_DEVICE void Fetch(const T* data, Four<Word> (&words)[kQuads], Word absent) const {
    const T* const start = data + (origin_ + first_ * stride_);
    const bool in_quads = MovesQuads(start);
    if constexpr (sizeof(T) == sizeof(uint16_t)) {
      uint2 pairs[kQuads];
      LOSSD_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        pairs[q] = {absent << 16 | absent, absent << 16 | absent};
        if (in_quads && IsWhole(q)) pairs[q] = *reinterpret_cast<const uint2*>(start + q * kStep);
      }
      ForAll(
          [&](int q, int c) { words[q][c] = (c < 2 ? pairs[q].x : pairs[q].y) >> (c % 2 * 16); });
    } else {
      LOSSD_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        words[q] = {absent, absent, absent, absent};
        if (in_quads && IsWhole(q)) {
          words[q] = *reinterpret_cast<const Four<Word>*>(start + q * kStep);
        }
      }
    }
    ForEachSingle(start,
                  [&](int q, int c, const T* from) { words[q][c] = static_cast<Word>(*from); });
  }

  template <class T>
  LOSSD_DEVICE void Put(T* data, const Bits& bits) const {
    T* const start = data + (origin_ + first_ * stride_);
    LOSSD_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      Four<T> quad;
      ForEachOfFour([&](int c) { quad[c] = bits[q][c]; });
      if (MovesQuads(start) && IsWhole(q)) StoreInOneAccess(start + q * kStep, quad);
    }
    ForEachSingle(start, [&](int q, int c, T* to) { *to = bits[q][c]; });
  }

  int64_t origin_;
  int64_t stride_;
  int count_;
  int first_;
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_TILE_CUH_
