#ifndef LOSSD_KERNELS_MATH_OUTLIERS_H_
#define LOSSD_KERNELS_MATH_OUTLIERS_H_

#include "kernels/exact_primitives.h"
#include "kernels/math/lane.h"

namespace lossd::kernels {

// The column of a row's target, or -1 if that is in another block.
LOSSD_INLINE int32_t TargetColumn(const TakeTargets& args, int64_t row) {
  const int64_t target = args.targets[row];
  const bool is_here = target >= args.first_class && target < args.first_class + args.classes;
  return is_here ? static_cast<int32_t>(target - args.first_class) : -1;
}

LOSSD_INLINE void TakeTarget(const TakeTargets& args, int64_t row, int32_t column, int64_t next) {
  args.outliers[row] = {0.0F, column, next};
  if (column < 0) return;
  args.outliers[row].value = args.gradients[row * args.classes + column];
  args.gradients[row * args.classes + column] = 0.0F;
}

// Calls body(value, position in the depth) for each outlier in a line of the left operand.
template <class Body>
LOSSD_INLINE void ForEachOutlier(const Outliers& outliers, int64_t line, Body body) {
  if (outliers.by_row == nullptr) return;
  const bool is_transposed = outliers.firsts != nullptr;
  for (int64_t row = is_transposed ? outliers.firsts[line] : line; row != Outlier::kNone;) {
    const Outlier outlier = outliers.by_row[row];
    if (outlier.column >= 0) body(outlier.value, is_transposed ? row : int64_t{outlier.column});
    row = is_transposed ? outlier.next : Outlier::kNone;
  }
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_OUTLIERS_H_
