// Which indices and offsets are good.

#ifndef LOSSD_KERNELS_MATH_INDICES_H_
#define LOSSD_KERNELS_MATH_INDICES_H_

#include "kernels/math/lane.h"
#include "kernels/primitives.h"

namespace lossd::kernels {

LOSSD_INLINE bool Allows(const WidenIndices& args, int64_t index) {
  return (index >= 0 && index <= args.highest) || (args.has_ignored && index == args.ignored);
}

// What is stored for a good index. An ignored one may be any number, so the sum wraps.
LOSSD_INLINE int64_t Shifted(const WidenIndices& args, int64_t index) {
  return static_cast<int64_t>(static_cast<uint64_t>(index) + static_cast<uint64_t>(args.shift));
}

// For the offset at `i`, which follows `previous`.
LOSSD_INLINE bool Allows(const OffsetsToBounds& args, int64_t i, int64_t offset, int64_t previous) {
  const int64_t lowest = i == args.bags ? args.total : previous;
  const int64_t highest = i == 0 ? 0 : args.total;
  return offset >= lowest && offset <= highest;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_INDICES_H_
