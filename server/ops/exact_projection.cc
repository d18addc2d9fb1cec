#include "server/ops/exact_projection.h"

#include <algorithm>

namespace lossd::server {

using kernels::ExactProduct;

int64_t ExactProjection::WorkspaceBytes(const Needs& needs) {
  int64_t total = 0;
  ExactProjection(needs, [&](int64_t bytes) {  // NOLINT(bugprone-unused-raii)
    total = std::min(kTooLarge, total + Aligned(bytes));
    return nullptr;
  });
  return total;
}

// No operand has more lines or depth than the longest side.
int64_t ExactProjection::LeastScratch(const Needs& needs) {
  const int64_t side = SegmentOf(std::max({needs.rows, needs.classes, needs.width}), 0).count;
  const kernels::Rounded square = {.lines = side, .depth = side, .slices = needs.slices};
  return std::max(LeastScratchBytes(kernels::RoundLines{.out = square}),
                  LeastScratchBytes(ExactProduct{square, square}));
}

ExactProjection::ExactProjection(const Needs& needs, Allocator allocate)
    : needs_(needs),
      input_rows_(allocate, needs.slices, needs.rows, needs.width),
      weight_rows_(allocate, needs.slices, needs.classes, needs.width) {
  const auto take = [&]<class T>(T*& array, int64_t rows, int64_t columns) {
    array = static_cast<T*>(allocate(ElementCount({{rows, columns, sizeof(T)}})));
  };
  if (Defers()) take(slot_steps_, needs.slots, needs.classes);
  if (needs.wants_input) {
    gradient_rows_ = {allocate, needs.slices, needs.rows, needs.classes};
    weight_columns_ = {allocate, needs.slices, needs.width, needs.classes};
  }
  if (needs.wants_weight) {
    gradient_columns_ = {allocate, needs.slices, needs.classes, SegmentOf(needs.rows, 0).count};
    input_columns_ = {allocate, needs.slices, needs.width, needs.rows};
    if (SegmentsOf(needs.rows) > 1 && ResultType(needs.weight_type) != DType::kFloat32)
      take(totals_, needs.classes, needs.width);
  }
  if (needs.has_labels && (needs.wants_input || needs.wants_weight)) {
    take(outliers_, needs.rows, 1);
    take(firsts_, SegmentsOf(needs.rows), needs.classes);
  }
}

Lines ExactProjection::RowsOf(kernels::FloatsIn matrix, int64_t rows) const {
  return {{matrix, needs_.width, 1}, rows, needs_.width};
}

Lines ExactProjection::ColumnsOf(kernels::FloatsIn matrix, int64_t rows) const {
  return {{matrix, 1, needs_.width}, needs_.width, rows};
}

void ExactProjection::PrepareForward(kernels::FloatsIn input, int64_t rows,
                                     std::vector<Kernel>& kernels) const {
  input_rows_.RoundAll(RowsOf(input, rows), kernels);
}

void ExactProjection::Forward(const HeadBlock& block, std::vector<Kernel>& kernels) const {
  const int64_t classes = block.classes.count;
  const int64_t segments = SegmentsOf(needs_.width);
  for (int64_t segment = 0; segment < segments; ++segment) {
    kernels::RoundLines weight = weight_rows_.Round(RowsOf(block.weight, classes), segment);
    if (Defers()) weight.out.steps = StepsOfSlot(block.slot);
    kernels.emplace_back(weight);
    kernels.emplace_back(
        ExactProduct{.left = input_rows_.Segment(RowsOf(block.input, block.rows), segment),
                     .right = weight.out,
                     .earlier = {block.logits, segment > 0 ? 1 : 0, classes},
                     .bias = segment + 1 == segments ? block.bias : kernels::FloatsIn(),
                     .out = {block.logits},
                     .out_stride = classes,
                     .may_defer = Defers()});
  }
}

kernels::DeferredSteps ExactProjection::StepsOf(const HeadBlock& block) const {
  if (!Defers()) return {};
  return {input_rows_.Segment(RowsOf(block.input, block.rows), 0).steps, StepsOfSlot(block.slot),
          block.bias};
}

void ExactProjection::PrepareBackward(kernels::FloatsIn input, int64_t rows,
                                      std::vector<Kernel>& kernels) const {
  input_columns_.RoundAll(ColumnsOf(input, rows), kernels);
}

void ExactProjection::TakeTargets(const HeadBlock& block, const int64_t* targets,
                                  std::vector<Kernel>& kernels) const {
  if (!needs_.has_labels || !(needs_.wants_input || needs_.wants_weight)) return;
  for (int64_t segment = 0; segment < SegmentsOf(block.rows); ++segment) {
    const auto [first, rows] = SegmentOf(block.rows, segment);
    kernels.emplace_back(
        kernels::TakeTargets{.gradients = From(block.logits, first * block.classes.count),
                             .rows = rows,
                             .classes = block.classes.count,
                             .first_class = block.classes.first,
                             .targets = From(targets, first),
                             .outliers = From(outliers_, first),
                             .firsts = From(firsts_, segment * needs_.classes)});
  }
}

void ExactProjection::AddToInput(const HeadBlock& block, const BlockSum::Place& place,
                                 std::vector<Kernel>& kernels) const {
  static_assert(kernels::kBlock == kernels::kExactSegment);
  const int64_t classes = block.classes.count;
  const kernels::RoundLines gradient = gradient_rows_.Round(
      {{{block.logits}, classes, 1}, block.rows, classes, /*is_gradient=*/true}, 0);
  const kernels::RoundLines weight = weight_columns_.Round(ColumnsOf(block.weight, classes), 0);
  kernels.insert(kernels.end(), {gradient, weight,
                                 ExactProduct{.left = gradient.out,
                                              .right = weight.out,
                                              .outliers = {outliers_, nullptr, block.weight},
                                              .earlier = place.earlier,
                                              .out = place.out,
                                              .out_stride = needs_.width}});
}

void ExactProjection::AddToWeight(const HeadBlock& block, const float* carried,
                                  kernels::FloatsOut out, std::vector<Kernel>& kernels) const {
  const int64_t classes = block.classes.count;
  float* const totals = out.type == DType::kFloat32 ? static_cast<float*>(out.data) : totals_;
  for (int64_t segment = 0; segment < SegmentsOf(block.rows); ++segment) {
    const RowRange rows = SegmentOf(block.rows, segment);
    const kernels::RoundLines gradient =
        gradient_columns_.Round({{{From(block.logits, rows.first * classes)}, 1, classes},
                                 classes,
                                 rows.count,
                                 /*is_gradient=*/true},
                                0);
    const float* const earlier = segment == 0 ? carried : totals;
    kernels.emplace_back(gradient);
    kernels.emplace_back(ExactProduct{
        .left = gradient.out,
        .right = input_columns_.Segment(ColumnsOf(block.input, block.rows), segment),
        .outliers = {From(outliers_, rows.first), From(firsts_, segment * needs_.classes),
                     From(block.input, rows.first * needs_.width)},
        .earlier = {earlier, earlier != nullptr ? 1 : 0, needs_.width},
        .out = rows.end() == block.rows ? out : kernels::FloatsOut{totals},
        .out_stride = needs_.width});
  }
}

}  // namespace lossd::server
