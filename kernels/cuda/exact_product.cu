// Tensor cores write a panel of integer sums to scratch, and one kernel makes results of them.
// Without tensor cores, the float32 product gives the same sums.

#include <algorithm>

#include "kernels/cuda/quad_grid.cuh"
#include "kernels/cuda/tensor_cores.h"
#include "kernels/math/exact_product.h"
#include "kernels/math/outliers.h"

namespace lossd::kernels::cuda {
namespace {

// A thread keeps its columns' steps for this many rows,
constexpr int kRowsForEachThread = 16;
// and asks for the sums of this many before it uses any.
constexpr int kRowsInFlight = 4;

// A part of the result, and its sums for each product of two slices.
struct Panel {
  LOSSD_INLINE float* SumsOf(int a, int b) const { return sums + (2 * a + b) * rows * stride; }

  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
  float* sums;
  int64_t stride;
};

LOSSD_DEVICE Four<float> Read(FloatsIn in, const Quad& quad) {
  return Widen(in.type, Fetch(in, quad));
}

// Adds all but the bias to four scaled sums. `left` is how many columns remain.
LOSSD_DEVICE void AddTerms(const ExactProduct& args, int64_t row, int64_t column, int64_t left,
                           Four<float>& totals) {
  ForEachOutlier(args.outliers, row, [&](float value, int64_t k) {
    const Four<float> factors =
        Read(args.outliers.right, QuadAt(k * args.right.lines + column, left));
    ForEachOfFour([&](int c) { totals[c] += value * factors[c]; });
  });
  const EarlierSums& earlier = args.earlier;
#pragma unroll 1
  for (int n = earlier.count - 1; n >= 0; --n) {
    const Four<float> sums =
        Read({earlier.first},
             QuadAt(n * earlier.matrix_stride + row * earlier.row_stride + column, left));
    ForEachOfFour([&](int c) { totals[c] += sums[c]; });
  }
}

template <int kSlices>
__global__ void __launch_bounds__(kBlockThreads, 4)
    ScaleSums(const __grid_constant__ ExactProduct args, const Panel panel) {
  QuadLoop(CeilDiv(panel.rows, kRowsForEachThread), panel.columns, [&](int64_t run, int64_t at) {
    const int64_t column = panel.first_column + at;
    const int64_t left = panel.columns - at;
    Four<float> steps[kSlices];
    LOSSD_UNROLL
    for (int b = 0; b < kSlices; ++b)
      steps[b] = Read({args.right.steps}, QuadAt(b * args.right.lines + column, left));
    Four<float> bias = {-0.0F, -0.0F, -0.0F, -0.0F};
    if (args.bias.data != nullptr)
      bias = Read(args.bias, QuadAt(column * args.bias_stride, left, args.bias_stride));

    const int64_t end = Least(panel.rows, (run + 1) * kRowsForEachThread);
#pragma unroll 1
    for (int64_t first = run * kRowsForEachThread; first < end; first += kRowsInFlight) {
      Four<float> totals[kRowsInFlight];
      LOSSD_UNROLL
      for (int n = 0; n < kRowsInFlight; ++n) {
        const int64_t row = Least(first + n, end - 1);
        Four<float> sums[2 * kSlices - 1];
        LOSSD_UNROLL
        for (int i = 0; i < 2 * kSlices - 1; ++i) {
          sums[i] = *reinterpret_cast<const Four<float>*>(panel.SumsOf(i / 2, i % 2) +
                                                          row * panel.stride + at);
        }
        ForEachOfFour([&](int c) {
          totals[n][c] = SumOfSlices<float>(kSlices, [&](int a, int b) {
            return Scaled(sums[(2 * a + b) % (2 * kSlices - 1)][c],
                          args.left.steps[a * args.left.lines + panel.first_row + row],
                          steps[b % kSlices][c]);
          });
        });
      }
      LOSSD_UNROLL
      for (int n = 0; n < kRowsInFlight; ++n) {
        if (first + n >= end) break;
        const int64_t row = panel.first_row + first + n;
        AddTerms(args, row, column, left, totals[n]);
        ForEachOfFour([&](int c) { totals[n][c] += bias[c]; });
        StoreQuad(args.out, QuadAt(row * args.out_stride + column, left), totals[n]);
      }
    }
  });
}

cudaError_t MultiplySlices(const ExactProduct& args, const Panel& panel, int a, int b,
                           const LaunchContext& context) {
  const int64_t depth = args.left.padded_depth();
  const IntegerProduct product = {
      .left = args.left.integers + a * args.left.slice_size() + panel.first_row * depth,
      .right = args.right.integers + b * args.right.slice_size() + panel.first_column * depth,
      .rows = panel.rows,
      .columns = panel.stride,
      .depth = depth,
      .sums = panel.SumsOf(a, b)};
  bool is_queued = false;
  if (context.tensor_cores != nullptr)
    LOSSD_CUDA_TRY(context.tensor_cores->Multiply(product, is_queued));
  if (is_queued) return cudaSuccess;
  LaunchContext without_scratch = context;
  without_scratch.scratch_bytes = 0;
  return Launch(Product{.left = {{product.left, DType::kFloat16}, depth, 1},
                        .right = {{product.right, DType::kFloat16}, 1, depth},
                        .rows = product.rows,
                        .columns = product.columns,
                        .depth = depth,
                        .out = {product.sums}},
                without_scratch);
}

}  // namespace

// Room for one product's sums, but for all three where that is little.
int64_t ScratchBytes(const ExactProduct& args, int /*multiprocessors*/) {
  constexpr int64_t kLittle = 16 << 20;
  constexpr int64_t kMost = 128 << 20;
  if (args.may_defer) return 0;
  const int64_t sums = Least(kMost, Least(kMost, args.left.lines) * int64_t{sizeof(float)} *
                                        WholeQuads(Least(kMost, args.right.lines)));
  return std::max(sums, Least(kLittle, sums * args.slice_products()));
}

cudaError_t Launch(const ExactProduct& args, const LaunchContext& context) {
  const int64_t rows = args.left.lines;
  const int64_t columns = args.right.lines;
  if (rows == 0 || columns == 0) return cudaSuccess;
  if (args.may_defer) {
    return MultiplySlices(args, {0, rows, 0, columns, static_cast<float*>(args.out.data), columns},
                          0, 0, context);
  }
  const int64_t room = context.scratch_bytes / args.slice_products() / int64_t{sizeof(float)};
  const int64_t across = Least(WholeQuads(columns), room / kQuad * kQuad);
  if (across == 0) return cudaErrorInvalidValue;
  const int64_t down = CeilDiv(rows, CeilDiv(rows, room / across));
  for (int64_t row = 0; row < rows; row += down) {
    for (int64_t column = 0; column < columns; column += across) {
      const int64_t width = Least(across, columns - column);
      const Panel panel = {.first_row = row,
                           .rows = Least(down, rows - row),
                           .first_column = column,
                           .columns = width,
                           .sums = reinterpret_cast<float*>(context.scratch),
                           .stride = WholeQuads(width)};
      for (int i = 0; i < args.slice_products(); ++i)
        LOSSD_CUDA_TRY(MultiplySlices(args, panel, i / 2, i % 2, context));
      const Grid grid = ThreadForEachQuad(CeilDiv(panel.rows, kRowsForEachThread), width, context);
      LOSSD_CUDA_TRY(
          Start(args.left.slices == 1 ? ScaleSums<1> : ScaleSums<2>, grid, context, args, panel));
    }
  }
  return cudaSuccess;
}

}  // namespace lossd::kernels::cuda
