// Cases for exact products.

#include <algorithm>
#include <cmath>

#include "kernels/math/elements.h"
#include "tests/kernels/suites.h"

namespace lossd::kernels {
namespace {

Rounded Room(Case& c, int64_t lines, int64_t depth, int slices) {
  Rounded rounded = {.lines = lines, .depth = depth, .slices = slices};
  rounded.integers = c.OpaqueSpace<uint16_t>(slices * rounded.slice_size());
  rounded.steps = c.Space<float>(slices * lines);
  return rounded;
}

int64_t AnyDepth(Case& c) {
  return c.OneIn(3) ? c.OneOf<int64_t>({385, 768, 4095, 4096}) : c.Size(kExactSegment);
}

// Lines that bring sums to their bound, and lines at the ends of float32's range.
std::vector<float> HardLine(Case& c, int64_t depth) {
  const float scale = c.OneOf({1.0F, 1.0F, 1.0F, -1.0F, 0.37F, 0.0F, 1e-31F, 1e-42F, 1e15F, 3e38F});
  const int64_t kind = c.Below(5);
  const int64_t spike = c.OneIn(2) ? 0 : c.Below(depth + 1);
  std::vector<float> line(depth);
  for (int64_t k = 0; k < depth; ++k) {
    const float share = static_cast<float>(c.Below(1 << 20)) * 0x1p-20F;
    const float kinds[] = {1.0F, k == spike ? 1.0F : 0.0F, k == spike ? 1.0F : 0x1p-8F,
                           2 * k < depth ? 1.0F : -1.0F, share * share * share * share};
    line[k] = kinds[kind] * scale;
  }
  return line;
}

// [lines, depth], in either order.
Matrix AnyOperand(Case& c, int64_t lines, int64_t depth) {
  const bool is_along = c.OneIn(2);
  const int64_t stride = (is_along ? depth : lines) + c.OneOf({0, 0, 3});
  Matrix matrix = {{}, is_along ? stride : 1, is_along ? 1 : stride};
  const int64_t count = stride * (is_along ? lines : depth);
  if (c.OneIn(2)) {
    matrix.values = c.Floats(count);
    return matrix;
  }
  std::vector<float> values(count);
  for (int64_t i = 0; i < lines; ++i) {
    const std::vector<float> line = HardLine(c, depth);
    for (int64_t k = 0; k < depth; ++k)
      values[i * matrix.row_stride + k * matrix.column_stride] = line[k];
  }
  matrix.values = {c.Copy(values)};
  return matrix;
}

Rounded AnyRounded(Case& c, int64_t lines, int64_t depth, int slices) {
  RoundLines args = {.in = AnyOperand(c, lines, depth), .out = Room(c, lines, depth, slices)};
  args.dithers = slices == 1 && c.OneIn(2);
  c.Run(args);
  return args.out;
}

void ExactProducts(Case& c) {
  const int64_t depth = AnyDepth(c);
  const int64_t most = std::min<int64_t>(1025, kMost / (depth + 1));
  const int64_t rows = c.Size(most);
  const int64_t columns = c.Size(std::min(most, 2'000'000 / (rows + 1) / (depth + 16) + 3));
  const int slices = c.OneOf({1, 1, 2});
  ExactProduct args;
  args.left = AnyRounded(c, rows, depth, slices);
  args.right = AnyRounded(c, columns, depth, slices);
  args.out_stride = columns + c.OneOf({0, 0, 5});
  args.out = c.Out(rows * args.out_stride);
  if (c.OneIn(2)) args.bias = c.Floats(columns);
  args.bias_stride = c.OneIn(4) ? 0 : 1;
  if (c.OneIn(2)) {
    args.earlier = {.count = c.OneOf({1, 1, 3}),
                    .row_stride = args.out_stride,
                    .matrix_stride = rows * args.out_stride};
    float* const sums = c.Floats32(args.earlier.count * args.earlier.matrix_stride);
    args.earlier.first = sums;
    if (c.OneIn(2)) args.out = {sums};
  }
  c.Run(args);
}

// Both gradients of a block of a head.
void ExactGradients(Case& c) {
  const int64_t rows = c.OneIn(8) ? kExactSegment : c.Size(kExactSegment);
  const int64_t classes =
      std::max<int64_t>(c.Size(std::min<int64_t>(kBlock, kMost / (rows + 1))), 1);
  const int64_t width = c.Size(33);
  const int slices = c.OneOf({1, 1, 2});
  TakeTargets take = {.rows = rows, .classes = classes, .first_class = c.OneOf({0, 1}) * classes};
  take.gradients = c.Floats32(rows * classes);
  take.targets = c.Int64s(c.Labels(c.OneOf({1, 3}) * classes, rows));
  take.outliers = c.OpaqueSpace<Outlier>(rows);
  take.firsts = c.Space<int64_t>(classes);
  c.Run(take);
  for (const bool is_transposed : {false, true}) {
    const int64_t lines = is_transposed ? classes : rows;
    const int64_t depth = is_transposed ? rows : classes;
    ExactProduct args = {.out_stride = width};
    args.left = Room(c, lines, depth, slices);
    args.right = Room(c, width, depth, slices);
    args.outliers = {take.outliers, is_transposed ? take.firsts : nullptr, c.Floats(depth * width)};
    args.out = c.Out(lines * width);
    c.Run(RoundLines{
        .in = {{take.gradients}, is_transposed ? 1 : classes, is_transposed ? classes : 1},
        .out = args.left,
        .dithers = slices == 1});
    c.Run(RoundLines{.in = {args.outliers.right, 1, width}, .out = args.right});
    c.Run(args);
  }
}

// A head's block kernels must find the same logits, whether or not their scaling was left to them.
void ExactLogits(Case& c) {
  const auto formula =
      c.OneOf({HeadFormula::kCrossEntropy, HeadFormula::kLogProbs, HeadFormula::kKlDiv});
  const HeadSizes sizes = SizesOf(formula);
  const int heads = formula == HeadFormula::kKlDiv ? 2 : 1;
  const int64_t classes = c.OneIn(4) ? kBlock : std::max<int64_t>(c.Size(kBlock), 1);
  HeadLoss loss = {
      .formula = formula, .rows = c.Size(kMost / 2 / (classes + 64)), .classes = classes};
  loss.targets = c.Int64s(c.ValuesBelow(classes, loss.rows));
  loss.smoothing = heads == 1 ? c.OneOf({0.0F, 0.1F}) : 0.0F;
  const Upstream upstream = c.AnyUpstream(loss.rows * sizes.values);
  ExactProduct products[HeadLoss::kMostHeads];
  for (ExactProduct& product : std::span(products, heads)) {
    const int64_t depth = c.Size(16);
    product.left = AnyRounded(c, loss.rows, depth, 1);
    product.right = AnyRounded(c, classes, depth, 1);
    if (heads == 1 && c.OneIn(2)) product.bias = c.Floats(classes);
    product.out_stride = classes;
  }
  std::vector<std::vector<uint32_t>> results[2];
  for (const bool defers : {false, true}) {
    SummarizeBlock summarize = {.loss = loss};
    BlockGradient gradient = {.loss = loss, .wanted = {true, true}, .upstream = upstream};
    for (int n = 0; n < heads; ++n) {
      ExactProduct& product = products[n];
      summarize.logits[n] = gradient.logits[n] = c.Space<float>(loss.rows * classes);
      product.out = {gradient.logits[n]};
      product.may_defer = defers && (n == 0 || c.OneIn(2));
      if (product.may_defer)
        summarize.steps[n] =
            gradient.steps[n] = {product.left.steps, product.right.steps, product.bias};
      c.Run(product);
    }
    summarize.summaries = c.OpaqueSpace<float>(loss.rows * sizes.summary);
    MergeBlocks merge = {.loss = loss, .summaries = summarize.summaries};
    gradient.normalizers = merge.normalizers = c.Space<float>(loss.rows * sizes.normalizer);
    merge.losses = c.Space<float>(loss.rows * sizes.values);
    c.Run(summarize);
    c.Run(merge);
    c.Run(gradient);
    auto& found = results[defers ? 1 : 0];
    found.push_back(
        c.Read(reinterpret_cast<const uint32_t*>(merge.losses), loss.rows * sizes.values));
    for (const float* logits : std::span(gradient.logits, heads))
      found.push_back(c.Read(reinterpret_cast<const uint32_t*>(logits), loss.rows * classes));
  }
  c.Expect(results[0] == results[1], "deferred steps give the same bits");
}

}  // namespace

void RunHardProduct(Case& c, int64_t rows, int64_t columns, int64_t depth) {
  const auto operand = [&](int64_t lines) {
    std::vector<float> values;
    for (int64_t i = 0; i < lines; ++i) {
      const std::vector<float> line = HardLine(c, depth);
      values.insert(values.end(), line.begin(), line.end());
    }
    const RoundLines args = {{{c.Copy(values)}, depth, 1}, Room(c, lines, depth, 1)};
    c.Run(args);
    return args.out;
  };
  c.Run(ExactProduct{.left = operand(rows),
                     .right = operand(columns),
                     .out = {c.Space<float>(rows * columns)},
                     .out_stride = columns});
}

std::vector<Suite> ExactSuites() {
  return {
      {"exact_products", ExactProducts, 240, 0x8d6ed88bcffceed7},
      {"exact_gradients", ExactGradients, 90, 0xbb24cc6b4dee828a},
      {"exact_logits", ExactLogits, 60, 0xea7ad8ac94b1a7a0},
  };
}

}  // namespace lossd::kernels
