// How exact products use their scratch, on every instruction set.

#ifndef LOSSD_KERNELS_CPU_EXACT_BLOCKS_H_
#define LOSSD_KERNELS_CPU_EXACT_BLOCKS_H_

#include "kernels/host_kernels.h"
#include "kernels/math/lane.h"

namespace lossd::kernels {

// The sums that are made at once. With a run of the depth, their rows of the left operand fit the
// L2 cache.
inline constexpr int64_t kExactBlockRows = 256;
inline constexpr int64_t kExactBlockColumns = 8 * kProductColumnStep;

// In sums, for each product of two slices.
struct ExactScratch {
  int64_t row_stride;
  int64_t size;
};

LOSSD_INLINE ExactScratch ExactScratchOf(const ExactProduct& args) {
  const int64_t columns = Least(args.right.padded_lines(), kExactBlockColumns);
  return {columns, columns * Least(args.left.padded_lines(), kExactBlockRows)};
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_EXACT_BLOCKS_H_
