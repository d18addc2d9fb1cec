// A row of up to 8,192 elements stays in registers. A longer one is read in each of a formula's
// passes.

#include "kernels/cuda/row.cuh"
#include "kernels/math/row_losses.h"

namespace lossd::kernels::cuda {
namespace {

// The usual triplet, without the code of the other norms.
struct EuclideanTriplet : Triplet {
  template <class Row>
  static LOSSD_DEVICE float Evaluate(const RowLoss& args, Row& row, float upstream) {
    RowLoss fixed = {.triplet = args.triplet};
    fixed.triplet.norm = Norm::kTwo;
    return Triplet::Evaluate(fixed, row, upstream);
  }
};

// Rows that share a block are whole warps, and meet at no barrier, so each may go its own way.
template <class Shape, class Formula>
__global__ void __launch_bounds__(Shape::kMostThreads, 1)
    EvaluateRows(const __grid_constant__ RowLoss args, int64_t width_per_warp) {
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; index < args.rows;
       index += step) {
    Row<Shape, Formula::kInputs> row(OperandsOf(args, index), width_per_warp);
    const float loss = EvaluateRow<Formula>(args, index, row);
    if (threadIdx.x == 0 && args.losses != nullptr) args.losses[index] = loss;
  }
}

template <class Shape, class Formula>
cudaError_t LaunchAs(const RowLoss& args, const LaunchContext& context) {
  const RowLayout layout = Shape::Layout(args.width == 0 ? 1 : args.width);
  return Start(EvaluateRows<Shape, Formula>,
               {BlocksFor(args.rows, layout.threads.y, context), layout.threads}, context, args,
               layout.width_per_warp);
}

}  // namespace

cudaError_t Launch(const RowLoss& args, const LaunchContext& context) {
  constexpr int kMostWarps = 8;  // More would not leave the registers for three inputs.
  using Kept = ShortRows<kMostWarps>;
  using HalfTile = ShortRows<1, kTileQuads / 2>;
  if (args.formula == RowFormula::kTriplet && args.triplet.norm == Norm::kTwo) {
    if (args.width <= HalfTile::kMostWidth)
      return LaunchAs<HalfTile, EuclideanTriplet>(args, context);
    if (args.width <= Kept::kMostWidth) return LaunchAs<Kept, EuclideanTriplet>(args, context);
  }
  cudaError_t code = cudaSuccess;
  WithFormula(args.formula, [&]<class Formula>(Formula /*formula*/) {
    code = args.width <= Kept::kMostWidth ? LaunchAs<Kept, Formula>(args, context)
                                          : LaunchAs<LongRows<kMostWarps>, Formula>(args, context);
  });
  return code;
}

}  // namespace lossd::kernels::cuda
