// A tile of a row in the registers of adjacent threads, eight quads each. A warp holds a whole
// tile; four threads hold a row of up to 128 elements.
//
// A row of odd length starts between 16-byte boundaries. Its quads are then shifted back onto the
// boundaries, and the first thread's leading elements wrap around to the tile's end. That rotates
// the 128 lanes of a row sum, and a fold by halves pairs the same lanes under any rotation.

#ifndef LOSSD_KERNELS_CUDA_TILE_CUH_
#define LOSSD_KERNELS_CUDA_TILE_CUH_

#include "kernels/cuda/row_sum.cuh"

namespace lossd::kernels::cuda {

inline constexpr int kTileQuads = kTile / kWarp / kQuad;

using TileValues = Four<float>[kTileQuads];

template <int kThreads>
class Tile {
 public:
  static constexpr int kStep = kThreads * kQuad;
  static constexpr int kLength = kStep * kTileQuads;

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

  LOSSD_DEVICE Quad operator[](int q) const {
    const int64_t start = origin_ + first_ * stride_ + q * kStep * stride_;
    return {start, first_ + q * kStep, count_, stride_, q == 0 ? kLength : 0};
  }

  // Calls body(q, c) for each element of the quads in use. Some of those may be absent.
  template <class Body>
  LOSSD_DEVICE void ForEach(Body body) const {
    ForEachQuad([&](int q) { ForEachOfFour([&](int c) { body(q, c); }); });
  }

  LOSSD_DEVICE void Load(FloatsIn in, TileValues& values, float absent = 0.0F) const {
    Fetched fetched[kTileQuads] = {};
    ForEachQuad([&](int q) { fetched[q] = Fetch(in, (*this)[q], absent); });
    Reset(values);
    ForEachQuad([&](int q) { values[q] = Widen(in.type, fetched[q]); });
  }

  // Sets each element to value(q, c).
  template <class Value>
  LOSSD_DEVICE void Assign(TileValues& values, Value value) const {
    Reset(values);
    ForEach([&](int q, int c) { values[q][c] = value(q, c); });
  }

  // Writes value(q, c) to each element.
  template <class Value>
  LOSSD_DEVICE void Store(FloatsOut out, Value value) const {
    ForEachQuad([&](int q) {
      StoreQuad(out, (*this)[q], {value(q, 0), value(q, 1), value(q, 2), value(q, 3)});
    });
  }

  // The tile's sum of term(q, c), which must be a zero for an absent element.
  template <class Term>
  LOSSD_DEVICE float Sum(Term term) const {
    constexpr int kLaneQuads = kSumLanes / kStep;
    Four<float> lanes[kLaneQuads] = {};
    Four<float> wrapped = {};  // These are the last of their lanes.
    ForEach([&](int q, int c) {
      const float value = term(q, c);
      const bool wraps = q == 0 && first_ + c < 0;
      if (wraps) wrapped[c] = value;
      lanes[q % kLaneQuads][c] += wraps ? 0.0F : value;
    });
    ForEachOfFour([&](int c) { lanes[0][c] += wrapped[c]; });
    LOSSD_UNROLL
    for (int half = kLaneQuads / 2; half > 0; half /= 2) {
      LOSSD_UNROLL
      for (int q = 0; q < half; ++q) {
        ForEachOfFour([&](int c) { lanes[q][c] += lanes[q + half][c]; });
      }
    }
    return FoldByHalves<kThreads>(lanes[0]);
  }

 private:
  // A register that only some paths write would stay taken through the whole kernel.
  static LOSSD_DEVICE void Reset(TileValues& values) {
    LOSSD_UNROLL
    for (Four<float>& quad : values) quad = {};
  }

  // Unrolled, so that arrays indexed by the quad stay in registers.
  template <class Body>
  LOSSD_DEVICE void ForEachQuad(Body body) const {
    LOSSD_UNROLL
    for (int q = 0; q < kTileQuads; ++q) {
      if (count_ > 0 && first_ + q * kStep < count_) body(q);
    }
  }

  int64_t origin_;
  int64_t stride_;
  int count_;
  int first_;
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_TILE_CUH_
