#ifndef LOSSD_KERNELS_MATH_PAIR_TREE_H_
#define LOSSD_KERNELS_MATH_PAIR_TREE_H_

#include "kernels/math/lane.h"

namespace lossd::kernels {

// Sums a stream of values as a tree of adjacent pairs; an odd one out moves up a level unchanged.
class PairTree {
 public:
  LOSSD_INLINE void Add(float value) {
    // As in a binary counter, each trailing one is a finished subtree of the same size.
    for (uint64_t carry = count_++; (carry & 1) != 0; carry >>= 1) {
      value = subtrees_[--depth_] + value;
    }
    subtrees_[depth_++] = value;
  }

  LOSSD_INLINE float Total() const {
    if (depth_ == 0) return 0.0F;
    float total = subtrees_[depth_ - 1];
    for (int i = depth_ - 2; i >= 0; --i) total = subtrees_[i] + total;
    return total;
  }

 private:
  float subtrees_[64];
  uint64_t count_ = 0;
  int depth_ = 0;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_PAIR_TREE_H_
