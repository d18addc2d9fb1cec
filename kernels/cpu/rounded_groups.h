// The vector kernels' form of a Rounded. Lines come in groups of a vector's lanes. A group has a
// vector for each two steps of the depth, and a lane of that holds its line's two int16.

#ifndef LOSSD_KERNELS_CPU_ROUNDED_GROUPS_H_
#define LOSSD_KERNELS_CPU_ROUNDED_GROUPS_H_

#include "kernels/cpu/vector.h"
#include "kernels/exact_primitives.h"

namespace lossd::kernels::LOSSD_ISA {

using IntegerTag = hn::RebindToSigned<FloatTag>;

LOSSD_INLINE int64_t PairsOf(const Rounded& rounded) { return CeilDiv(rounded.depth, 2); }

// Where a line's first pair is. The next is kLanes on.
LOSSD_INLINE int32_t* LineOf(const Rounded& rounded, int slice, int64_t line) {
  return reinterpret_cast<int32_t*>(rounded.integers + slice * rounded.slice_size()) +
         line / kLanes * kLanes * PairsOf(rounded) + line % kLanes;
}

}  // namespace lossd::kernels::LOSSD_ISA

#endif  // LOSSD_KERNELS_CPU_ROUNDED_GROUPS_H_
