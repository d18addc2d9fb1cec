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
      Shape::ForEachTile(operands.width, width_per_warp, [&](int64_t first) {
        Read(TileFrom(first, operands.is_read ? operands.width : 0), first);
      });
    }
  }

  template <class... Terms>
  LOSSD_DEVICE Several<float, sizeof...(Terms)> Sums(Terms... terms) {
    typename Shape::Tree trees[sizeof...(Terms)];
    Pass([&](const Tile<kWarp>& tile, auto at) {
      int n = 0;
      (trees[n++].Add(
           tile.Sum([&](int q, int c) { return tile[q].Has(c) ? terms(at(q, c)) : 0.0F; })),
       ...);
    });
    Several<float, sizeof...(Terms)> sums;
    LOSSD_UNROLL
    for (size_t n = 0; n < sizeof...(Terms); ++n) sums[n] = trees[n].Total();
    Shape::Combine(sums.values, Plus());
    return sums;
  }

  template <class... Terms>
  LOSSD_DEVICE Several<float, sizeof...(Terms)> Maxima(Terms... terms) {
    Several<float, sizeof...(Terms)> maxima = {(static_cast<void>(terms), -kInfinity)...};
    Pass([&](const Tile<kWarp>& tile, auto at) {
      tile.ForEach([&](int q, int c) {
        int n = 0;
        ((maxima[n] = fmaxf(maxima[n], tile[q].Has(c) ? terms(at(q, c)) : -kInfinity), ++n), ...);
      });
    });
    LOSSD_UNROLL
    for (float& maximum : maxima.values) maximum = CombineThreads<kWarp>(maximum, Larger());
    Shape::Combine(maxima.values, Larger());
    return maxima;
  }

  template <class Gradients>
  LOSSD_DEVICE void Write(Gradients gradients) {
    if (!HasGradient(operands_)) return;
    Pass([&](const Tile<kWarp>& tile, auto at) {
      tile.ForEach([&](int q, int c) {
        const auto results = gradients(at(q, c));
        ForEachInput([&](int n) { values_[n][q][c] = results[n]; });
      });
      ForEachInput([&](int n) {
        tile.Store(operands_.gradients[n], [&](int q, int c) { return values_[n][q][c]; });
      });
    });
  }

  LOSSD_DEVICE void Clear() const {
    Shape::ForEachTile(operands_.width, width_per_warp_, [&](int64_t first) {
      ForEachInput([&](int n) {
        TileFrom(first, operands_.width).Store(operands_.gradients[n], [](int, int) {
          return 0.0F;
        });
      });
    });
  }

 protected:
  // Replaces each element of a kept row's input with change(element, position).
  template <class Change>
  LOSSD_DEVICE void Map(int n, Change change) {
    static_assert(Shape::kKeepsRow);
    Shape::ForEachTile(operands_.width, width_per_warp_, [&](int64_t first) {
      const Tile<kWarp> tile = TileFrom(first, operands_.width);
      tile.ForEach([&](int q, int c) {
        if (!tile[q].Has(c)) return;
        values_[n][q][c] = change(values_[n][q][c], static_cast<int>(first) + tile[q].Position(c));
      });
    });
  }

 private:
  template <class Body>
  static LOSSD_DEVICE void ForEachInput(Body body) {
    LOSSD_UNROLL
    for (int n = 0; n < kInputs; ++n) body(n);
  }

  LOSSD_DEVICE Tile<kWarp> TileFrom(int64_t first, int64_t width) const {
    return {operands_.start + first, width - first};
  }

  LOSSD_DEVICE void Read(const Tile<kWarp>& tile, int64_t first) {
    ForEachInput([&](int n) {
      tile.MovedTo(operands_.input_starts[n] + first).Load(operands_.inputs[n], values_[n]);
    });
  }

  // Calls body(tile, at) for each of this warp's tiles, where at(q, c) gives its elements.
  template <class Body>
  LOSSD_DEVICE void Pass(Body body) {
    Shape::ForEachTile(operands_.width, width_per_warp_, [&](int64_t first) {
      const Tile<kWarp> tile = TileFrom(first, operands_.width);
      if constexpr (!Shape::kKeepsRow) Read(tile, first);
      body(tile, [&](int q, int c) {
        Elements<float, kInputs> x;
        x.position = SmallToFloat(static_cast<uint32_t>(first) + tile[q].Position(c));
        ForEachInput([&](int n) { x[n] = values_[n][q][c]; });
        return x;
      });
    });
  }

  const RowOperands operands_;
  const int64_t width_per_warp_;
  TileValues values_[kInputs];
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_ROW_CUH_
