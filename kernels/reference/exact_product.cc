// Its integers are int16, line after line.

#include "kernels/math/exact_product.h"

#include <algorithm>

#include "kernels/math/elements.h"
#include "kernels/math/outliers.h"
#include "kernels/reference/kernels.h"

namespace lossd::kernels {
namespace {

int16_t* IntegersOf(const Rounded& rounded, int slice, int64_t line) {
  return reinterpret_cast<int16_t*>(rounded.integers) + slice * rounded.slice_size() +
         line * rounded.depth;
}

// Leaves what remains in `values`.
void RoundSlice(const RoundLines& args, int slice, int64_t line, float* values) {
  const int64_t depth = args.out.depth;
  uint32_t largest = 0;
  for (int64_t k = 0; k < depth; ++k) largest = std::max(largest, MagnitudeBits(values[k]));
  const Magnifier<float> magnify(FromBits(largest));
  uint32_t squares = 0;
  for (int64_t k = 0; k < depth; ++k) squares += SquareBound(magnify(values[k]));
  const Rounder<float> rounder(magnify, squares);
  args.out.steps[slice * args.out.lines + line] = Canonical(rounder.step());
  for (int64_t k = 0; k < depth; ++k) {
    const float magnified = magnify(values[k]);
    const float integer =
        AsFloat16Holds(args.dithers ? rounder.Dither(magnified, k) : rounder.Round(magnified));
    IntegersOf(args.out, slice, line)[k] = static_cast<int16_t>(integer);
    values[k] = Remainder(values[k], integer, rounder.step());
  }
}

float Output(const ExactProduct& args, int64_t row, int64_t column) {
  float total = SumOfSlices<float>(args.left.slices, [&](int a, int b) {
    const int16_t* const left = IntegersOf(args.left, a, row);
    const int16_t* const right = IntegersOf(args.right, b, column);
    int32_t sum = 0;
    for (int64_t k = 0; k < args.left.depth; ++k) sum += left[k] * right[k];
    return Scaled(static_cast<float>(sum), args.left.steps[a * args.left.lines + row],
                  args.right.steps[b * args.right.lines + column]);
  });
  ForEachOutlier(args.outliers, row, [&](float value, int64_t k) {
    total += value * Load(args.outliers.right, k * args.right.lines + column);
  });
  const EarlierSums& earlier = args.earlier;
  for (int n = earlier.count - 1; n >= 0; --n)
    total += earlier.first[n * earlier.matrix_stride + row * earlier.row_stride + column];
  return args.bias.data == nullptr ? total : total + Load(args.bias, column * args.bias_stride);
}

}  // namespace

void reference::RunRoundLines(const RoundLines& args, Range lines, float* scratch) {
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    for (int64_t k = 0; k < args.out.depth; ++k)
      scratch[k] = Load(args.in.values, line * args.in.row_stride + k * args.in.column_stride);
    for (int slice = 0; slice < args.out.slices; ++slice) RoundSlice(args, slice, line, scratch);
  }
}

void reference::RunExactProduct(const ExactProduct& args, Range rows, Range columns,
                                float* /*scratch*/) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = columns.begin; column < columns.end; ++column)
      Store(args.out, row * args.out_stride + column, Output(args, row, column));
  }
}

void Run(const TakeTargets& args) {
  std::fill_n(args.firsts, args.classes, Outlier::kNone);
  for (int64_t row = args.rows - 1; row >= 0; --row) {
    const int32_t column = TargetColumn(args, row);
    TakeTarget(args, row, column, column < 0 ? Outlier::kNone : args.firsts[column]);
    if (column >= 0) args.firsts[column] = row;
  }
}

}  // namespace lossd::kernels
