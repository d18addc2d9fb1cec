// The `Row` of kernels/math/row.h. Each pass reads a tile of every input once, and its terms then
// find that tile in the L1 cache.

#ifndef LOSSD_KERNELS_CPU_ROW_H_
#define LOSSD_KERNELS_CPU_ROW_H_

#include "kernels/cpu/row_sum.h"
#include "kernels/math/row.h"

namespace lossd::kernels::LOSSD_ISA {

template <int kInputs>
class Row {
 public:
  LOSSD_INLINE explicit Row(const RowOperands& operands) : operands_(operands) {}

  template <class... Terms>
  Several<float, sizeof...(Terms)> Sums(Terms... terms) {
    PairTree trees[sizeof...(Terms)];
    ForEachTile(operands_.width, [&](int64_t first, int64_t count) {
      Read(first, count);
      PairTree* tree = trees;
      (tree++->Add(TileSum(
           count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY { return terms(At(i, vector)); })),
       ...);
    });
    Several<float, sizeof...(Terms)> sums;
    for (size_t n = 0; n < sizeof...(Terms); ++n) sums[n] = trees[n].Total();
    return sums;
  }

  template <class... Terms>
  Several<float, sizeof...(Terms)> Maxima(Terms... terms) {
    constexpr size_t kTerms = sizeof...(Terms);
    constexpr int64_t kChains = kTerms == 1 ? 4 : 2;  // They hide the comparisons' latency.
    Floats chains[kChains][kTerms];
    for (auto& lanes : chains) {
      for (Floats& lane : lanes) lane = -kInfinity;
    }
    const auto take = [&](int64_t chain, int64_t i, auto vector) LOSSD_LOOP_BODY {
      const Floats values[] = {vector.Pad(terms(At(i, vector)), -kInfinity)...};
      LOSSD_UNROLL
      for (size_t n = 0; n < kTerms; ++n) chains[chain][n] = Larger(chains[chain][n], values[n]);
    };
    ForEachTile(operands_.width, [&](int64_t first, int64_t count) LOSSD_LOOP_BODY {
      Read(first, count);
      int64_t done = 0;
      for (; done + kChains * kLanes <= count; done += kChains * kLanes) {
        LOSSD_UNROLL
        for (int64_t chain = 0; chain < kChains; ++chain)
          take(chain, done + chain * kLanes, WholeVector());
      }
      ForEachVector(count - done,
                    [&](int64_t i, auto vector) LOSSD_LOOP_BODY { take(0, done + i, vector); });
    });
    Several<float, kTerms> maxima;
    for (size_t n = 0; n < kTerms; ++n) {
      Floats lanes = -kInfinity;
      for (const auto& chain : chains) lanes = Larger(lanes, chain[n]);
      maxima[n] = LargestLane(lanes);
    }
    return maxima;
  }

  template <class Gradients>
  void Write(Gradients gradients) {
    if (!HasGradient(operands_)) return;
    ForEachTile(operands_.width, [&](int64_t first, int64_t count) {
      Read(first, count);
      const Slice slice = {operands_.start + first, count};
      TileWriter writers[] = {{operands_.gradients[0], slice},
                              {operands_.gradients[1], slice},
                              {operands_.gradients[2], slice}};
      float* const outs[] = {writers[0].data(), writers[1].data(), writers[2].data()};
      ForEachVector(count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
        const auto values = gradients(At(i, vector));
        LOSSD_UNROLL
        for (int n = 0; n < kInputs; ++n) {
          if (outs[n] != nullptr) vector.Store(Canonical(values[n]), outs[n] + i);
        }
      });
    });
  }

 private:
  LOSSD_INLINE void Read(int64_t first, int64_t count) {
    first_ = static_cast<uint32_t>(first);
    for (int n = 0; n < kInputs; ++n)
      tiles_[n] = readers_[n].Read(operands_.inputs[n], {operands_.input_starts[n] + first, count});
  }

  template <class Vector>
  LOSSD_INLINE Elements<Floats, kInputs> At(int64_t i, Vector vector) const {
    Elements<Floats, kInputs> x;
    x.position = SmallToFloat(Counting(first_ + static_cast<uint32_t>(i)));
    LOSSD_UNROLL
    for (int n = 0; n < kInputs; ++n) x[n] = vector.Load(tiles_[n] + i);
    return x;
  }

  TileReader readers_[kInputs];
  const RowOperands operands_;
  uint32_t first_ = 0;  // The position of the tiles.
  const float* tiles_[kInputs];
};

}  // namespace lossd::kernels::LOSSD_ISA

#endif  // LOSSD_KERNELS_CPU_ROW_H_
