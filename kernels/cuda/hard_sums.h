// The products that are hardest to sum exactly, and their right answers.

#ifndef LOSSD_KERNELS_CUDA_HARD_SUMS_H_
#define LOSSD_KERNELS_CUDA_HARD_SUMS_H_

#include <cstdint>

#include "kernels/exact_primitives.h"

namespace lossd::kernels::cuda {

struct HardSums {
  static constexpr int kLines = 64;

  // It takes some milliseconds. A depth always gives the same lines.
  void Make(int64_t depth);

  uint16_t lines[kLines * kExactSegment];  // In float16, and each of that depth.
  float sums[kLines * kLines];             // Of each line with each.
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_HARD_SUMS_H_
