// A tile of a row in the registers of a warp, in quads. Its type, alignment and length are tested
// once, and not for each quad.
//
// A row of odd length starts between 16-byte boundaries. Its quads are then shifted back onto the
// boundaries, and the first thread's leading elements wrap around to the tile's end. That rotates
// the 128 lanes of a row sum, and a fold by halves pairs the same lanes under any rotation.

#ifndef LOSSD_KERNELS_CUDA_TILE_CUH_
#define LOSSD_KERNELS_CUDA_TILE_CUH_

#include "kernels/cuda/row_sum.cuh"
#include "kernels/math/row.h"

namespace lossd::kernels::cuda {

inline constexpr int kTileQuads = kTile / kSumLanes;

// What a kernel knows of its tiles.
struct AnyTiles {
  static constexpr bool kOfLongRow = false;
  static constexpr bool kHaveQuads = false;
  static LOSSD_DEVICE DType TypeOf(DType type) { return type; }
};

// Nearly all are whole, so loops do not test for unused quads. Stores are marked to leave the cache
// first, since the row may be read again.
struct TilesOfLongRow : AnyTiles {
  static constexpr bool kOfLongRow = true;
};

// Each tensor is also of this type, aligned and contiguous.
template <DType kType>
struct PlainTilesOfLongRow : TilesOfLongRow {
  static constexpr bool kHaveQuads = true;
  static LOSSD_DEVICE DType TypeOf(DType /*type*/) { return kType; }
};

// With fewer quads, it holds the whole of a shorter row. A thread's elements are numbered from 0,
// and those past the tile's end are absent.
template <int kQuads = kTileQuads, class Known = AnyTiles>
class Tile {
 public:
  static constexpr int kLength = kQuads * kSumLanes;
  static constexpr int kEach = kQuads * kQuad;
  static constexpr bool kOfLongRow = Known::kOfLongRow;
  using Values = Several<float, kEach>;

  // The first kLength of `left` elements, which lie from `origin` on at `stride`.
  LOSSD_DEVICE Tile(int64_t origin, int64_t left, int64_t stride = 1)
      : origin_(origin),
        stride_(stride),
        count_(left < 0 ? 0 : static_cast<int>(Least(left, kLength))),
        shift_(static_cast<int>(origin) & (kQuad - 1)) {}

  // The `count` elements from `first` on, a multiple of kTile, of a row that starts at `start`.
  static LOSSD_DEVICE Tile OfRow(int64_t start, int64_t first, int count, int64_t stride) {
    Tile tile(start, 0, stride);
    tile.origin_ += first * stride;
    tile.count_ = count;
    return tile;
  }

  // The same positions in the same registers, of adjacent elements from `origin` on.
  LOSSD_DEVICE Tile MovedTo(int64_t origin) const {
    Tile moved = *this;
    moved.origin_ = origin;
    moved.stride_ = 1;
    return moved;
  }

  LOSSD_DEVICE int count() const { return count_; }
  LOSSD_DEVICE bool Holds(int position) const {
    return static_cast<unsigned>(position) < static_cast<unsigned>(count_);
  }
  LOSSD_DEVICE int Position(int i) const { return First() + Offset(i) + (Wraps(i) ? kLength : 0); }
  // The number of this thread's element at a position in the tile, or -1 if another has it.
  LOSSD_DEVICE int ElementAt(int position) const {
    const int offset = (position - First()) & (kLength - 1);
    return offset % kSumLanes < kQuad ? offset / kSumLanes * kQuad + offset % kSumLanes : -1;
  }
  LOSSD_DEVICE bool Has(int i) const {
    return i < kQuad ? Position(i) < count_ : Offset(i) < count_ - First();
  }

  // Calls body(i) for each element of the quads in use. Some of those may be absent.
  template <class Body>
  LOSSD_DEVICE void ForEach(Body body) const {
    ForEachQuad([&](int q) { ForEachOfFour([&](int c) { body(q * kQuad + c); }); });
  }

  // Calls body(i, staged[Position(i)]) for those elements. `staged` is kLength aligned floats of
  // shared memory.
  template <class Body>
  LOSSD_DEVICE void ForEachStaged(const float* staged, Body body) const {
    if (shift_ != 0) return ForEach([&](int i) { body(i, staged[Position(i)]); });
    ForEachQuad([&](int q) {
      const Four<float> quad = LoadFour(staged + q * kSumLanes + Lane() * kQuad);
      ForEachOfFour([&](int c) { body(q * kQuad + c, quad[c]); });
    });
  }

  LOSSD_DEVICE void FillAbsent(Values& values, float absent) const {
    if (count_ < kLength) ForEach([&](int i) { values[i] = Has(i) ? values[i] : absent; });
  }

  // `absent` must be exact in every type.
  LOSSD_DEVICE void Load(FloatsIn in, Values& values, float absent = 0.0F) const {
    in.type = Known::TypeOf(in.type);
    if (in.type == DType::kFloat32 && HasQuads<float>(in.data)) {
      const auto load_quad = [&](int q, const float* from) {
        const Four<float> quad = LoadFour(from);
        ForEachOfFour([&](int c) { values[q * kQuad + c] = quad[c]; });
      };
      Visit(
          static_cast<const float*>(in.data), load_quad,
          [&](int i, const float* from) { values[i] = *from; },
          [&] { Unrolled<kEach>([&](int i) { values[i] = absent; }); });
    } else if (IsHalf(in.type) && HasQuads<uint16_t>(in.data)) {
      LoadHalves(in, values, absent);
    } else {
      LoadOneByOne(in, values, absent);
    }
  }

  // Uses the values up. Does nothing for an optional output that is not wanted.
  LOSSD_DEVICE void Store(FloatsOut out, Values& values, bool may_have_nan = true) const {
    if (out.data == nullptr) return;
    out.type = Known::TypeOf(out.type);
    if (may_have_nan) ForEach([&](int i) { values[i] = Canonical(values[i]); });
    if (out.type == DType::kFloat32 && HasQuads<float>(out.data)) {
      const auto store_quad = [&](int q, float* to) {
        const float* const quad = &values[q * kQuad];
        StoreVector(reinterpret_cast<float4*>(to), {quad[0], quad[1], quad[2], quad[3]});
      };
      Visit(
          static_cast<float*>(out.data), store_quad, [&](int i, float* to) { *to = values[i]; },
          [] {});
    } else if (out.type != DType::kFloat32 && HasQuads<uint16_t>(out.data)) {
      StoreHalves(out, values, may_have_nan);
    } else {
      StoreOneByOne(out, values);
    }
  }

  // Stores zeros, in little code.
  LOSSD_DEVICE void Clear(FloatsOut out) const {
    out.type = Known::TypeOf(out.type);
#pragma unroll 1
    for (int first = First(); first < count_; first += kSumLanes) {
      StoreQuad(out, {origin_ + first * stride_, first, count_, stride_}, {});
    }
  }

  // The tile's `kCount` sums. add(i, lane) adds an element's terms, which must be zeros if it is
  // absent.
  template <int kCount, class Add>
  LOSSD_DEVICE Several<float, kCount> Sums(Add add) const {
    Several<float, kCount> lanes[kQuad] = {};
    Several<float, kCount> wrapped[kQuad - 1];  // These are the last of their lanes.
    ForEach([&](int i) {
      add(i, lanes[i % kQuad]);
      if (i >= kQuad - 1) return;
      Unrolled<kCount>([&](int n) {
        wrapped[i][n] = Wraps(i) ? lanes[i][n] : 0.0F;
        lanes[i][n] = Wraps(i) ? 0.0F : lanes[i][n];
      });
    });
    Several<float, kCount> sums;
    Unrolled<kCount>([&](int n) {
      sums[n] = FoldByHalves({lanes[0][n] + wrapped[0][n], lanes[1][n] + wrapped[1][n],
                              lanes[2][n] + wrapped[2][n], lanes[3][n]});
    });
    return sums;
  }

  template <class Term>
  LOSSD_DEVICE float Sum(Term term) const {
    return Sums<1>([&](int i, Several<float, 1>& lane) { lane[0] += term(i); })[0];
  }

  // Of one value from each thread.
  LOSSD_DEVICE float Largest(float own) const { return CombineThreads<kWarp>(own, Larger()); }

 private:
  static LOSSD_DEVICE int Offset(int i) { return i / kQuad * kSumLanes + i % kQuad; }
  LOSSD_DEVICE int First() const { return Lane() * kQuad - shift_; }
  LOSSD_DEVICE bool Wraps(int i) const { return i < kQuad - 1 && First() < -i; }

  template <class Body>
  LOSSD_DEVICE void ForEachQuad(Body body) const {
    Unrolled<kQuads>([&](int q) {
      if (kOfLongRow || q == 0 || q * kSumLanes < count_ + shift_) body(q);
    });
  }

  // With a plain store, nvcc merges this path with that for edges, and stores element by element.
  template <class Vector>
  static LOSSD_DEVICE void StoreVector(Vector* to, Vector vector) {
    kOfLongRow ? __stcs(to, vector) : __stwb(to, vector);
  }

  template <class T>
  LOSSD_DEVICE bool HasQuads(const void* data) const {
    const auto address = reinterpret_cast<uintptr_t>(data) + (origin_ - shift_) * sizeof(T);
    return Known::kHaveQuads || (stride_ == 1 && address % sizeof(Four<T>) == 0);
  }

  // Calls one(q, address) for element `c` of each quad, where that is present.
  template <class T, class One>
  LOSSD_DEVICE void VisitColumn(T* data, int c, One one) const {
    const int first = First() + c;
    T* address = data + origin_ + first * stride_;
    if (first < 0 ? first + kLength < count_ : first < count_)
      one(0, first < 0 ? address + kLength * stride_ : address);
    Unrolled<kQuads - 1>([&](int q) {
      address += kSumLanes * stride_;
      if ((q + 1) * kSumLanes < count_ - first) one(q + 1, address);
    });
  }

  // These two are loops, to keep the code small. Each turn moves every quad along by one element,
  // since an index that is not a constant would put the values in local memory.
  LOSSD_DEVICE void LoadOneByOne(FloatsIn in, Values& values, float absent) const {
    Unrolled<kEach>([&](int i) { values[i] = absent; });
#pragma unroll 1
    for (int c = 0; c < kQuad; ++c) {
      Unrolled<kEach>([&](int i) { values[i] = i % kQuad < kQuad - 1 ? values[i + 1] : absent; });
      const auto load = [&](const auto* data, auto widen) {
        VisitColumn(data, c,
                    [&](int q, auto from) { values[q * kQuad + kQuad - 1] = widen(*from); });
      };
      const auto convert = [](auto x) { return static_cast<float>(x); };
      if (in.type == DType::kFloat32) {
        load(static_cast<const float*>(in.data), convert);
      } else if (IsHalf(in.type)) {
        load(static_cast<const uint16_t*>(in.data), [&](uint16_t bits) {
          return Select(in.type == DType::kBfloat16, FromBfloat16(bits), FromFloat16(bits));
        });
      } else {
        load(static_cast<const double*>(in.data), convert);
      }
    }
  }

  LOSSD_DEVICE void StoreOneByOne(FloatsOut out, Values& values) const {
#pragma unroll 1
    for (int c = 0; c < kQuad; ++c) {
      if (out.type == DType::kFloat32) {
        VisitColumn(static_cast<float*>(out.data), c,
                    [&](int q, float* to) { *to = values[q * kQuad]; });
      } else {
        VisitColumn(static_cast<uint16_t*>(out.data), c,
                    [&](int q, uint16_t* to) { *to = RoundToHalf(out.type, values[q * kQuad]); });
      }
      Unrolled<kEach>([&](int i) {
        if (i % kQuad < kQuad - 1) values[i] = values[i + 1];
      });
    }
  }

  // Calls whole(q, address) for each quad that is one access, and one(i, address) for the other
  // elements, where `data` HasQuads. If any may be absent, it calls fill() first.
  template <class T, class Whole, class One, class Fill>
  LOSSD_DEVICE void Visit(T* data, Whole whole, One one, Fill fill) const {
    T* const from = Anchored(data + origin_ + First());
    const auto edge = [&](int i) { one(i, from + (Wraps(i) ? kLength : 0) + Offset(i)); };
    if (count_ == kLength) {
      Unrolled<kQuads - 1>([&](int q) { whole(q + 1, from + (q + 1) * kSumLanes); });
      First() >= 0 ? whole(0, from) : ForEachOfFour(edge);
      if (kOfLongRow) __syncwarp();  // Or the first thread might do the next tile apart.
      return;
    }
    fill();
    ForEachQuad([&](int q) {
      const int last = q * kQuad + kQuad - 1;
      if (Has(last) && (q > 0 || First() >= 0)) return whole(q, from + q * kSumLanes);
      if (q > 0 && !Has(q * kQuad)) return;
      ForEachOfFour([&](int c) {
        if ((q == 0 || c < kQuad - 1) && Has(q * kQuad + c)) edge(q * kQuad + c);
      });
    });
  }

  LOSSD_DEVICE void LoadHalves(FloatsIn in, Values& values, float absent) const {
    uint32_t pairs[kEach / 2] = {};
    const auto load_quad = [&](int q, const uint16_t* from) {
      const uint2 quad = *reinterpret_cast<const uint2*>(from);
      pairs[2 * q] = quad.x;
      pairs[2 * q + 1] = quad.y;
    };
    const auto load_one = [&](int i, const uint16_t* from) {
      pairs[i / 2] = __byte_perm(pairs[i / 2], *from, i % 2 == 0 ? 0x3254 : 0x5410);
    };
    Visit(static_cast<const uint16_t*>(in.data), load_quad, load_one, [&] {
      Unrolled<kEach / 2>([&](int n) { pairs[n] = RoundToHalf(in.type, absent) * 0x10001; });
    });
    if (in.type == DType::kBfloat16) {
      Unrolled<kEach>([&](int i) {
        values[i] = i % 2 == 0 ? LowBfloat16(pairs[i / 2]) : HighBfloat16(pairs[i / 2]);
      });
    } else {
      Unrolled<kEach>([&](int i) { values[i] = FromFloat16(pairs[i / 2] >> (i % 2 * 16)); });
    }
  }

  // Of a pair of float16. The sum carries into the top bit of a half that is above infinity.
  static LOSSD_DEVICE uint32_t WithCanonicalNans(uint32_t pair) {
    const uint32_t nans = ((((pair & 0x7fff7fff) + 0x03ff03ff) >> 15) & 0x10001) * 0xffff;
    return (pair & ~nans) | (0x7e007e00 & nans);
  }

  LOSSD_DEVICE void StoreHalves(FloatsOut out, const Values& values, bool may_have_nan) const {
    uint32_t pairs[kEach / 2] = {};
    const auto pack = [&](auto round) {
      ForEach([&](int i) {
        if (i % 2 == 0) pairs[i / 2] = round(values[i], values[i + 1]);
      });
    };
    if (out.type == DType::kBfloat16) {
      pack([](float low, float high) { return PackBfloat16(low, high); });
    } else {
      pack([](float low, float high) { return PackFloat16(low, high); });
      if (may_have_nan) {
        ForEach([&](int i) {
          if (i % 2 == 0) pairs[i / 2] = WithCanonicalNans(pairs[i / 2]);
        });
      }
    }
    const auto store_quad = [&](int q, uint16_t* to) {
      StoreVector(reinterpret_cast<uint2*>(to), {pairs[2 * q], pairs[2 * q + 1]});
    };
    const auto store_one = [&](int i, uint16_t* to) { *to = pairs[i / 2] >> (i % 2 * 16); };
    Visit(static_cast<uint16_t*>(out.data), store_quad, store_one, [] {});
  }

  int64_t origin_;
  int64_t stride_;
  int count_;
  int shift_;
};

// With all the threads of a block, copies `count` floats to aligned shared memory, which has room
// for whole quads.
LOSSD_DEVICE void Stage(FloatsIn in, int count, float* staged) {
  constexpr int kInFlight = 4;
  const auto step = static_cast<int>(blockDim.x * blockDim.y * kQuad);
  const auto own = static_cast<int>((threadIdx.y * blockDim.x + threadIdx.x) * kQuad);
#pragma unroll 1
  for (int first = own; first < count; first += kInFlight * step) {
    Fetched fetched[kInFlight];
    Unrolled<kInFlight>(
        [&](int n) { fetched[n] = Fetch(in, QuadAt(first + n * step, count - first - n * step)); });
    Unrolled<kInFlight>([&](int n) {
      if (first + n * step >= count) return;
      *reinterpret_cast<Four<float>*>(staged + first + n * step) = Widen(in.type, fetched[n]);
    });
  }
}

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_TILE_CUH_
