// When cross entropy is vectorised across rows, and the scratch that it needs either way.

#ifndef LOSSD_KERNELS_CPU_CROSS_ENTROPY_BLOCKS_H_
#define LOSSD_KERNELS_CPU_CROSS_ENTROPY_BLOCKS_H_

#include "kernels/math/lane.h"
#include "kernels/primitives.h"

namespace lossd::kernels {

// What a row keeps of each kBlock classes, in scratch after its exponentials.
struct ClassBlock {
  float maximum;
  float exp_sum;
  float mass;
};

inline constexpr int64_t kMaxRowsPerBlock = 512;

// Arrays of [classes][rows] in scratch: the logits and the probabilities.
inline constexpr int64_t kBlockArrays = 2;

// A multiple of every vector's lanes; or 0 where a row's own classes fill vectors better.
LOSSD_INLINE int64_t RowsPerBlock(const CrossEntropy& args) {
  constexpr int64_t kBlockFloats = 16 * int64_t{kTile};
  const int64_t most_classes = args.inner >= 4 ? kTile : 48;
  if (args.classes == 0 || args.classes > most_classes) return 0;
  // A block that is transposed on its way in must stay in the L1 cache.
  return args.inner == 1 ? 64 : Least(kMaxRowsPerBlock, kBlockFloats / args.classes / 16 * 16);
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_CROSS_ENTROPY_BLOCKS_H_
