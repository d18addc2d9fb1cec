// A row of up to 8,192 elements stays in registers. A longer one is read in each of a formula's
// passes.

#include "kernels/cuda/row_shapes.cuh"
#include "kernels/math/row_losses.h"

namespace lossd::kernels::cuda {
namespace {

template <class Shape, int kInputs>
class Row {
 public:
  LOSSD_DEVICE Row(const RowLoss& args, int64_t index, int64_t width_per_warp)
      : args_(args), index_(index), width_per_warp_(width_per_warp) {
    const bool is_read = args.mask == nullptr || args.mask[index] != 0;
    if constexpr (Shape::kKeepsRow) {
      Shape::ForEachTile(args.width, width_per_warp, [&](int64_t first) {
        Read(TileFrom(first, is_read ? args.width : 0), first);
      });
    }
  }

  template <class... Terms>
  LOSSD_DEVICE Several<float, sizeof...(Terms)> Sums(Terms... terms) {
    typename Shape::Tree trees[sizeof...(Terms)];
    Pass([&](const Tile<kWarp>& tile) {
      int n = 0;
      (trees[n++].Add(
           tile.Sum([&](int q, int c) { return tile[q].Has(c) ? terms(At(q, c)) : 0.0F; })),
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
    Pass([&](const Tile<kWarp>& tile) {
      tile.ForEach([&](int q, int c) {
        int n = 0;
        ((maxima[n] = fmaxf(maxima[n], tile[q].Has(c) ? terms(At(q, c)) : -kInfinity), ++n), ...);
      });
    });
    LOSSD_UNROLL
    for (float& maximum : maxima.values) maximum = CombineThreads<kWarp>(maximum, Larger());
    Shape::Combine(maxima.values, Larger());
    return maxima;
  }

  template <class Gradients>
  LOSSD_DEVICE void Write(Gradients gradients) {
    if (!HasGradient(args_)) return;
    Pass([&](const Tile<kWarp>& tile) {
      tile.ForEach([&](int q, int c) {
        const auto results = gradients(At(q, c));
        ForEachInput([&](int n) { values_[n][q][c] = results[n]; });
      });
      ForEachInput([&](int n) {
        tile.Store(args_.gradients[n], [&](int q, int c) { return values_[n][q][c]; });
      });
    });
  }

  LOSSD_DEVICE void Clear() const {
    Shape::ForEachTile(args_.width, width_per_warp_, [&](int64_t first) {
      ForEachInput([&](int n) {
        TileFrom(first, args_.width).Store(args_.gradients[n], [](int, int) { return 0.0F; });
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
    return {index_ * args_.width + first, width - first};
  }

  LOSSD_DEVICE void Read(const Tile<kWarp>& tile, int64_t first) {
    ForEachInput([&](int n) {
      tile.MovedTo(InputStart(args_, n, index_) + first).Load(args_.inputs[n], values_[n]);
    });
  }

  // Calls body(tile) for each of this warp's tiles, with its elements at hand.
  template <class Body>
  LOSSD_DEVICE void Pass(Body body) {
    Shape::ForEachTile(args_.width, width_per_warp_, [&](int64_t first) {
      const Tile<kWarp> tile = TileFrom(first, args_.width);
      if constexpr (!Shape::kKeepsRow) Read(tile, first);
      body(tile);
    });
  }

  LOSSD_DEVICE Several<float, kInputs> At(int q, int c) const {
    Several<float, kInputs> x;
    ForEachInput([&](int n) { x[n] = values_[n][q][c]; });
    return x;
  }

  const RowLoss& args_;
  const int64_t index_;
  const int64_t width_per_warp_;
  TileValues values_[kInputs];
};

// Rows that share a block are whole warps, and meet at no barrier, so each may go its own way.
template <class Shape, class Formula>
__global__ void __launch_bounds__(Shape::kMostThreads, 1)
    EvaluateRows(const __grid_constant__ RowLoss args, int64_t width_per_warp) {
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; index < args.rows;
       index += step) {
    Row<Shape, Formula::kInputs> row(args, index, width_per_warp);
    const float loss = EvaluateRow<Formula>(args, index, row);
    if (threadIdx.x == 0) args.losses[index] = loss;
  }
}

template <class Shape>
cudaError_t LaunchAs(const RowLoss& args, const LaunchContext& context) {
  void (*kernel)(RowLoss, int64_t) = nullptr;
  WithFormula(args.formula, [&](auto formula) { kernel = EvaluateRows<Shape, decltype(formula)>; });
  const RowLayout layout = Shape::Layout(args.width == 0 ? 1 : args.width);
  return Start(kernel, {BlocksFor(args.rows, layout.threads.y, context), layout.threads}, context,
               args, layout.width_per_warp);
}

}  // namespace

cudaError_t Launch(const RowLoss& args, const LaunchContext& context) {
  // Half the warps of a cross entropy, for the registers of three inputs.
  return args.width <= ShortRows::kMostWidth ? LaunchAs<ShortRows>(args, context)
                                             : LaunchAs<LongRows<8>>(args, context);
}

}  // namespace lossd::kernels::cuda
