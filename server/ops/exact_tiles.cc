#include "server/ops/exact_tiles.h"

#include "kernels/math/lane.h"

namespace lossd::server {
namespace {

// Tiles are cut as segments are.
int64_t LargestTile(int64_t size) { return SegmentOf(size, 0).count; }

Lines LinesOf(kernels::Matrix matrix, RowRange lines, RowRange depth) {
  matrix.values =
      From(matrix.values, lines.first * matrix.row_stride + depth.first * matrix.column_stride);
  return {matrix, lines.count, depth.count};
}

}  // namespace

ExactTiles::ExactTiles(Site& site, int slices, const kernels::Product& largest,
                       bool left_is_gradient)
    : down_(kernels::CeilDiv(largest.rows, kernels::kExactSegment)),
      across_(kernels::CeilDiv(largest.columns, kernels::kExactSegment)),
      segments_(SegmentsOf(largest.depth)),
      left_is_gradient_(left_is_gradient),
      left_(AllocatorOf(site), slices, LargestTile(largest.rows), LargestTile(largest.depth)),
      right_(AllocatorOf(site), slices, LargestTile(largest.columns), LargestTile(largest.depth)),
      totals_(site.Workspace<float>(segments_ > 1 && largest.out.type != DType::kFloat32
                                        ? LargestTile(largest.rows) * LargestTile(largest.columns)
                                        : 0)) {}

int64_t ExactTiles::turns() const { return ElementCount({{down_, across_, segments_}}); }

std::vector<Kernel> ExactTiles::Turn(const kernels::Product& product, int64_t turn,
                                     kernels::EarlierSums earlier) const {
  const int64_t tile = turn / segments_;
  const RowRange rows = SegmentOf(product.rows, tile / across_);
  const RowRange columns = SegmentOf(product.columns, tile % across_);
  const RowRange depth = SegmentOf(product.depth, turn % segments_);
  Lines left = LinesOf(product.left, rows, depth);
  left.is_gradient = left_is_gradient_;
  const Lines right = LinesOf(Transposed(product.right), columns, depth);

  // The turn before may have left the same lines there.
  std::vector<Kernel> kernels;
  if (segments_ > 1 || columns.first == 0) kernels.emplace_back(left_.Round(left, 0));
  if (segments_ > 1 || across_ > 1 || tile == 0) kernels.emplace_back(right_.Round(right, 0));

  const int64_t start = ElementCount({{rows.first, product.columns}}) + columns.first;
  kernels::ExactProduct part = {.left = left_.Segment(left, 0),
                                .right = right_.Segment(right, 0),
                                .earlier = earlier,
                                .bias = From(product.bias, columns.first * product.bias_stride),
                                .bias_stride = product.bias_stride,
                                .out = From(product.out, start),
                                .out_stride = product.columns};
  part.earlier.first = From(earlier.first, start);
  const bool is_wide = product.out.type == DType::kFloat32;
  float* const totals = is_wide ? static_cast<float*>(part.out.data) : totals_;
  const int64_t totals_stride = is_wide ? product.columns : columns.count;
  if (depth.first > 0) part.earlier = {totals, 1, totals_stride};
  if (depth.end() < product.depth) {
    part.bias = {};
    part.out = {totals};
    part.out_stride = totals_stride;
  }
  kernels.emplace_back(part);
  return kernels;
}

}  // namespace lossd::server
