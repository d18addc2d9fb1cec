// How a product's scratch is laid out, on every instruction set.

#ifndef LOSSD_KERNELS_CPU_PRODUCT_BLOCKS_H_
#define LOSSD_KERNELS_CPU_PRODUCT_BLOCKS_H_

#include "kernels/host_kernels.h"
#include "kernels/math/lane.h"

namespace lossd::kernels {

// The floats of the right operand that are packed at once, to stay in the L2 cache.
inline constexpr int64_t kRightBlockFloats = 2 * kProductColumnStep * kSegment;

// Offsets in floats. The packed rows of the left operand come first.
struct ProductScratch {
  int64_t right;
  int64_t totals;  // Sums of segments, for an output too narrow to hold them.
  int64_t end;
};

LOSSD_INLINE ProductScratch ProductScratchOf(const Product& args) {
  const auto round_up = [](int64_t value, int64_t step) { return CeilDiv(value, step) * step; };
  const int64_t rows = round_up(Least(args.rows, kMaxProductRows), kProductRowStep);
  const int64_t columns = round_up(Least(args.columns, kMaxProductColumns), kProductColumnStep);
  const int64_t depth = Least(args.depth, kSegment);
  const int64_t right = round_up(rows * depth, 16);
  const int64_t totals = right + Least(kRightBlockFloats, columns * depth);
  const bool needs_totals = args.depth > kSegment && args.out.type != DType::kFloat32;
  return {right, totals, totals + (needs_totals ? rows * columns : 0)};
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_PRODUCT_BLOCKS_H_
