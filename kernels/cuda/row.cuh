// The `Row` of kernels/math/row.h, for the threads of a shape whose tiles are warps.

#ifndef LOSSD_KERNELS_CUDA_ROW_CUH_
#define LOSSD_KERNELS_CUDA_ROW_CUH_

#include "kernels/cuda/row_shapes.cuh"
#include "kernels/math/row.h"

namespace lossd::kernels::cuda {

template <class Shape, int kInputs>
class Row {
 public:
  LOSSD_DEVICE explicit Row(const RowOperands& operands, int64_t width_per_warp = kTile)
      : operands_(operands), width_per_warp_(width_per_warp) {
    if constexpr (Shape::kKeepsRow) {
      Shape::ForEachTile(operands.width, width_per_warp,
                         [&](int64_t first) { Read(TileFrom(first, operands.width), first); });
    }
  }

  // All the terms of an element are taken together, so what they share is computed once.
  template <class... Terms>
  LOSSD_DEVICE Several<float, sizeof...(Terms)> Sums(Terms... terms) {
    constexpr int kTerms = sizeof...(Terms);
    typename Shape::Tree trees[kTerms];
    Pass([&](const Tile& tile, auto at) {
      const auto parts = tile.template Sums<kTerms>([&](int i, Several<float, kTerms>& lane) {
        const float values[] = {terms(at(i))...};
        Unrolled<kTerms>([&](int n) { lane[n] += Select(tile.Has(i), values[n], 0.0F); });
      });
      Unrolled<kTerms>([&](int n) { trees[n].Add(parts[n]); });
    });
    Several<float, kTerms> sums;
    Unrolled<kTerms>([&](int n) { sums[n] = trees[n].Total(); });
    Shape::Combine(sums.values, Plus());
    return sums;
  }

  template <class... Terms>
  LOSSD_DEVICE Several<float, sizeof...(Terms)> Maxima(Terms... terms) {
    constexpr int kTerms = sizeof...(Terms);
    Several<float, kTerms> maxima = {(static_cast<void>(terms), -kInfinity)...};
    Pass([&](const Tile& tile, auto at) {
      tile.ForEach([&](int i) {
        const float values[] = {terms(at(i))...};
        Unrolled<kTerms>([&](int n) {
          maxima[n] = fmaxf(maxima[n], Select(tile.Has(i), values[n], -kInfinity));
        });
      });
    });
    Unrolled<kTerms>([&](int n) { maxima[n] = CombineThreads<kWarp>(maxima[n], Larger()); });
    Shape::Combine(maxima.values, Larger());
    return maxima;
  }

  // Only the first `kOutputs` gradients are computed.
  template <int kOutputs = kInputs, class Gradients>
  LOSSD_DEVICE void Write(Gradients gradients) {
    if (!HasGradient(operands_)) return;
    Pass([&](const Tile& tile, auto at) {
      tile.ForEach([&](int i) {
        const auto results = gradients(at(i));
        Unrolled<kOutputs>([&](int n) { values_[n][i] = results[n]; });
      });
      Unrolled<kOutputs>([&](int n) { tile.Store(operands_.gradients[n], values_[n]); });
    });
  }

 protected:
  using Tile = typename Shape::Tile;

  LOSSD_DEVICE Tile TileFrom(int64_t first, int64_t width) const {
    return {operands_.start + first, width - first};
  }

  const RowOperands operands_;
  typename Tile::Values values_[kInputs];

 private:
  LOSSD_DEVICE void Read(const Tile& tile, int64_t first) {
    Unrolled<kInputs>([&](int n) {
      tile.MovedTo(operands_.input_starts[n] + first).Load(operands_.inputs[n], values_[n]);
    });
  }

  // Calls body(tile, at) for each of this warp's tiles, where at(i) gives its elements.
  template <class Body>
  LOSSD_DEVICE void Pass(Body body) {
    Shape::ForEachTile(operands_.width, width_per_warp_, [&](int64_t first) {
      const Tile tile = TileFrom(first, operands_.width);
      if constexpr (!Shape::kKeepsRow) Read(tile, first);
      body(tile, [&](int i) {
        Elements<float, kInputs> x;
        x.position = SmallToFloat(static_cast<uint32_t>(first) + tile.Position(i));
        Unrolled<kInputs>([&](int n) { x[n] = values_[n][i]; });
        return x;
      });
    });
  }

  const int64_t width_per_warp_;
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_ROW_CUH_
