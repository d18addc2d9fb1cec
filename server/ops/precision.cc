#include "server/ops/precision.h"

#include <algorithm>

#include "kernels/math/lane.h"

namespace lossd::server {

using kernels::kExactSegment;

OptionSpec PrecisionOption() {
  return Choice("precision", "highest", {"highest", "high", "medium"},
                "Of the products. `high` and `medium` round the operands, and use a GPU's tensor "
                "cores. Each has the same bits on every device.");
}

int SlicesOf(const BoundCall& call) {
  const std::string& precision = call.options.Choice("precision");
  if (precision == "highest") return 0;
  return precision == "high" ? 2 : 1;
}

int64_t SegmentsOf(int64_t depth) {
  return std::max<int64_t>(kernels::CeilDiv(depth, kExactSegment), 1);
}

RowRange SegmentOf(int64_t depth, int64_t segment) {
  const int64_t first = segment * kExactSegment;
  return {first, std::min<int64_t>(kExactSegment, depth - first)};
}

RoundedLines::RoundedLines(Allocator allocate, int slices, int64_t most_lines, int64_t most_depth)
    : largest_{.lines = most_lines, .depth = SegmentOf(most_depth, 0).count, .slices = slices} {
  const int64_t padded_depth = kernels::Rounded{.depth = most_depth}.padded_depth();
  largest_.integers = static_cast<uint16_t*>(
      allocate(ByteCount(DType::kFloat16, {{slices, largest_.padded_lines(), padded_depth}})));
  largest_.steps = static_cast<float*>(
      allocate(ByteCount(DType::kFloat32, {{slices, most_lines, SegmentsOf(most_depth)}})));
}

kernels::Rounded RoundedLines::Segment(const Lines& lines, int64_t segment) const {
  const int64_t slices_before = segment * largest_.slices;
  return {.integers = From(largest_.integers, slices_before * largest_.slice_size()),
          .steps = From(largest_.steps, slices_before * largest_.lines),
          .lines = lines.count,
          .depth = SegmentOf(lines.depth, segment).count,
          .slices = largest_.slices};
}

kernels::RoundLines RoundedLines::Round(const Lines& lines, int64_t segment) const {
  const int64_t first = SegmentOf(lines.depth, segment).first;
  kernels::Matrix in = lines.values;
  in.values = From(in.values, first * in.column_stride);
  return {.in = in,
          .out = Segment(lines, segment),
          .dithers = lines.is_gradient && largest_.slices == 1};
}

void RoundedLines::RoundAll(const Lines& lines, std::vector<Kernel>& kernels) const {
  for (int64_t segment = 0; segment < SegmentsOf(lines.depth); ++segment)
    kernels.emplace_back(Round(lines, segment));
}

}  // namespace lossd::server
