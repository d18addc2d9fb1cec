// A row of up to 8,192 elements stays in registers. A longer one is read in each of a formula's
// passes.

#include "kernels/cuda/row.cuh"
#include "kernels/math/row_losses.h"

namespace lossd::kernels::cuda {
namespace {

// Rows that share a block are whole warps, and meet at no barrier, so each may go its own way.
template <class Shape, class Formula>
__global__ void __launch_bounds__(Shape::kMostThreads, 1)
    EvaluateRows(const __grid_constant__ RowLoss args, int64_t width_per_warp) {
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; index < args.rows;
       index += step) {
    Row<Shape, Formula::kInputs> row(OperandsOf(args, index), width_per_warp);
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
