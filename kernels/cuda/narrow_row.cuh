// A row of up to 256 elements in the registers of 1, 2, 4 or 8 adjacent threads, with the
// interface of a Tile. They take its elements in turn, so a warp reads adjacent rows together:
// straight from memory where the elements lie far apart, as an image's classes do, and otherwise as
// one tile, which it deals out through shared memory.

#ifndef LOSSD_KERNELS_CUDA_NARROW_ROW_CUH_
#define LOSSD_KERNELS_CUDA_NARROW_ROW_CUH_

#include <algorithm>
#include <numeric>

#include "kernels/cuda/tile.cuh"

namespace lossd::kernels::cuda {

class NarrowRow {
 public:
  using Values = Tile<>::Values;
  static constexpr int kEach = Tile<>::kEach;
  static constexpr bool kOfLongRow = false;
  static constexpr int kMostThreads = 8;
  static constexpr int kLength = kEach * kMostThreads;
  static constexpr int kDealt = kTile + kQuad * kMostThreads;  // Absent elements are read too.

  // The base 2 logarithm of the threads for each row.
  static int LogThreadsFor(int64_t width, int64_t stride) {
    constexpr int kMostRowsOnABank = 8;
    const int64_t for_banks = stride == 1 ? std::gcd(width, kWarp) / kMostRowsOnABank : 1;
    int log = 0;
    while ((1 << log) < std::max(CeilDiv(width, kEach), for_banks)) ++log;
    return log;
  }

  // The warp has `rows` rows. This thread's starts at `origin`, or would if it were one of them.
  // `dealt` is the warp's kDealt floats of shared memory.
  LOSSD_DEVICE NarrowRow(int64_t origin, int width, int64_t stride, int log_threads, int rows,
                         float* dealt)
      : origin_(origin),
        stride_(stride),
        width_(width),
        log_threads_(log_threads),
        threads_(1 << log_threads),
        thread_(Lane() & (threads_ - 1)),
        row_(Lane() >> log_threads),
        rows_(rows),
        reach_((width + threads_ - 1) >> log_threads),
        own_(row_ < rows ? (width - thread_ + threads_ - 1) >> log_threads : 0),
        dealt_(dealt) {}

  LOSSD_DEVICE bool leads() const { return thread_ == 0; }
  LOSSD_DEVICE bool Holds(int position) const { return position >= 0; }
  LOSSD_DEVICE int Position(int i) const { return thread_ + i * threads_; }
  LOSSD_DEVICE int ElementAt(int position) const {
    return (position & (threads_ - 1)) == thread_ ? position >> log_threads_ : -1;
  }
  LOSSD_DEVICE bool Has(int i) const { return i < own_; }

  template <class Body>
  LOSSD_DEVICE void ForEach(Body body) const {
    ForEachFrom<0>(body);
  }

  template <class Body>
  LOSSD_DEVICE void ForEachStaged(const float* staged, Body body) const {
    ForEach([&](int i) { body(i, staged[Position(i)]); });
  }

  LOSSD_DEVICE void FillAbsent(Values& values, float absent) const {
    ForEach([&](int i) { values[i] = Has(i) ? values[i] : absent; });
  }

  // Every thread of the warp must call these two.
  LOSSD_DEVICE void Load(FloatsIn in, Values& values, float absent = 0.0F) const {
    if (stride_ == 1) return Deal(in, values, absent);
    ForEach([&](int i) { values[i] = absent; });
    const auto load = [&](int i, const auto* from) { values[i] = static_cast<float>(*from); };
    if (in.type == DType::kFloat32) return Visit(static_cast<const float*>(in.data), load);
    if (!IsHalf(in.type)) return Visit(static_cast<const double*>(in.data), load);
    uint16_t halves[kEach];  // All are asked for before any is used.
    Unrolled<kEach>([&](int i) { halves[i] = RoundToHalf(in.type, absent); });
    Visit(static_cast<const uint16_t*>(in.data),
          [&](int i, const uint16_t* from) { halves[i] = *from; });
    if (in.type == DType::kBfloat16)
      return ForEach([&](int i) { values[i] = LowBfloat16(halves[i]); });
    ForEach([&](int i) { values[i] = FromFloat16(halves[i]); });
  }

  LOSSD_DEVICE void Store(FloatsOut out, Values& values, bool may_have_nan = true) const {
    if (out.data == nullptr) return;
    if (stride_ == 1) return Collect(out, values, may_have_nan);
    if (may_have_nan) ForEach([&](int i) { values[i] = Canonical(values[i]); });
    if (out.type == DType::kFloat32)
      return Visit(static_cast<float*>(out.data), [&](int i, float* to) { *to = values[i]; });
    Visit(static_cast<uint16_t*>(out.data), [&](int i, uint16_t* to) {
      *to = out.type == DType::kBfloat16 ? PackBfloat16(values[i], values[i])
                                         : RoundToFloat16(values[i]);
    });
  }

  // No lane of the row sum has more than two elements, so it is all one fold by halves: within each
  // thread, and then across them.
  template <int kCount, class Add>
  LOSSD_DEVICE Several<float, kCount> Sums(Add add) const {
    const auto lanes = Fold<kCount, 0, 1>(add);
    Several<float, kCount> sums;
    Unrolled<kCount>(
        [&](int n) { sums[n] = (lanes[0][n] + lanes[2][n]) + (lanes[1][n] + lanes[3][n]); });
#pragma unroll 1
    for (int half = threads_ / 2; half > 0; half /= 2) {
      Unrolled<kCount>([&](int n) { sums[n] += Exchange(sums[n], half); });
    }
    return sums;
  }

  LOSSD_DEVICE float Largest(float own) const {
#pragma unroll 1
    for (int half = threads_ / 2; half > 0; half /= 2) own = fmaxf(own, Exchange(own, half));
    return own;
  }

 private:
  // A warp has at least four rows, so this starts at a multiple of four and is never shifted.
  LOSSD_DEVICE Tile<> AllRows() const {
    return {(origin_ - row_ * width_) & -int64_t{kQuad}, rows_ * width_};
  }

  // Nested, so that a short row takes one branch past all the rest.
  template <int kFirst, class Body>
  LOSSD_DEVICE void ForEachFrom(Body body) const {
    ForEachOfFour([&](int c) { body(kFirst + c); });
    if constexpr (kFirst + kQuad < kEach) {
      if (kFirst + kQuad < reach_) ForEachFrom<kFirst + kQuad>(body);
    }
  }

  // The folded sums of each `kStep`th group of four elements, from group `kGroup` on.
  template <int kCount, int kGroup, int kStep, class Add>
  LOSSD_DEVICE Several<Several<float, kCount>, kQuad> Fold(Add add) const {
    if constexpr (kStep * kQuad == kEach) {
      Several<Several<float, kCount>, kQuad> lanes = {};
      ForEachOfFour([&](int c) { add(kGroup * kQuad + c, lanes[c]); });
      return lanes;
    } else {
      auto lanes = Fold<kCount, kGroup, 2 * kStep>(add);
      if ((kGroup + kStep) * kQuad < reach_) {
        const auto others = Fold<kCount, kGroup + kStep, 2 * kStep>(add);
        ForEachOfFour(
            [&](int c) { Unrolled<kCount>([&](int n) { lanes[c][n] += others[c][n]; }); });
      }
      return lanes;
    }
  }

  // This thread's share of AllRows, from its element `i` on; and its own element `i`.
  LOSSD_DEVICE float* DealtQuad(int i) const { return dealt_ + i * kWarp + Lane() * kQuad; }
  LOSSD_DEVICE float& Dealt(int i) const { return dealt_[row_ * width_ + Position(i)]; }

  LOSSD_DEVICE void Deal(FloatsIn in, Values& values, float absent) const {
    Values all;
    AllRows().Load(in, all);
    __syncwarp();  // Others may still be reading what was dealt before.
    AllRows().ForEach([&](int i) {
      if (i % kQuad != 0) return;
      *reinterpret_cast<float4*>(DealtQuad(i)) = {all[i], all[i + 1], all[i + 2], all[i + 3]};
    });
    __syncwarp();
    ForEach([&](int i) { values[i] = Select(Has(i), Dealt(i), absent); });
  }

  LOSSD_DEVICE void Collect(FloatsOut out, const Values& values, bool may_have_nan) const {
    __syncwarp();
    ForEach([&](int i) {
      if (Has(i)) Dealt(i) = values[i];
    });
    __syncwarp();
    Values all;
    Unrolled<kTileQuads>([&](int q) {
      const Four<float> quad = LoadFour(DealtQuad(q * kQuad));
      ForEachOfFour([&](int c) { all[q * kQuad + c] = quad[c]; });
    });
    AllRows().Store(out, all, __any_sync(kWholeWarp, may_have_nan ? 1 : 0) != 0);
  }

  // Calls one(i, address) for each element that is present.
  template <class T, class One>
  LOSSD_DEVICE void Visit(T* data, One one) const {
    T* address = data + origin_ + thread_ * stride_;
    ForEach([&](int i) {
      if (Has(i)) one(i, address);
      address += threads_ * stride_;
    });
  }

  int64_t origin_;
  int64_t stride_;
  int width_;
  int log_threads_;
  int threads_;
  int thread_;  // In its row.
  int row_;     // In its warp.
  int rows_;
  int reach_;  // The elements of the thread that has the most.
  int own_;
  float* dealt_;
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_NARROW_ROW_CUH_
