// The products that are hardest to sum exactly, and their right answers.

#ifndef LOSSD_KERNELS_CUDA_HARD_SUMS_H_
#define LOSSD_KERNELS_CUDA_HARD_SUMS_H_

#include <cstdint>

namespace lossd::kernels::cuda {

struct HardSums {
  static constexpr int kLines = 64;
  static constexpr int kDepth = 4096;

  // Made at the first call, and never changed.
  static const HardSums& Get();

  uint16_t lines[kLines][kDepth];  // In float16.
  float sums[kLines][kLines];      // Of each line with each.
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_HARD_SUMS_H_
