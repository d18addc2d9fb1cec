// The k largest logits of a row. A key holds a logit above its class, so that no two are equal and
// the better one is larger. A row's keys are in a heap, with the least at its root.

#ifndef LOSSD_KERNELS_MATH_LARGEST_H_
#define LOSSD_KERNELS_MATH_LARGEST_H_

#include "kernels/head_primitives.h"
#include "kernels/math/rounding.h"

namespace lossd::kernels {

inline constexpr uint32_t kSignBit = 0x80000000U;

LOSSD_INLINE uint64_t KeyOf(float logit, int64_t of_class) {
  const uint32_t bits = ToBits(Canonical(logit + 0.0F));  // The sum makes -0 equal to 0.
  const uint32_t ordered = (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(of_class);
}

// A NaN for the key 0, which stands for none.
LOSSD_INLINE float LogitOf(uint64_t key) {
  const auto ordered = static_cast<uint32_t>(key >> 32);
  return FromBits((ordered & kSignBit) != 0 ? ordered ^ kSignBit : ~ordered);
}

// Whether a later class can enter a heap whose root has the logit `least`.
LOSSD_INLINE bool MayEnter(float logit, float least) { return Not(logit <= least); }

LOSSD_INLINE void ReplaceRoot(uint64_t* heap, int64_t size, uint64_t key) {
  int64_t at = 0;
  for (int64_t child = 1; child < size; child = 2 * at + 1) {
    if (child + 1 < size && heap[child + 1] < heap[child]) ++child;
    if (key <= heap[child]) break;
    heap[at] = heap[child];
    at = child;
  }
  heap[at] = key;
}

// Returns the logit at the root after that.
LOSSD_INLINE float Offer(const KeepLargest& args, int64_t row, int64_t column) {
  uint64_t* const heap = args.heaps + row * args.k;
  const uint64_t key = KeyOf(args.logits[row * args.classes + column], args.first_class + column);
  if (key > heap[0]) ReplaceRoot(heap, args.k, key);
  return LogitOf(heap[0]);
}

LOSSD_INLINE void SortRow(const SortLargest& args, int64_t row) {
  uint64_t* const heap = args.heaps + row * args.k;
  for (int64_t part = 1; part < args.parts; ++part) {
    const uint64_t* const other = heap + part * args.rows * args.k;
    for (int64_t i = 0; i < args.k; ++i) {
      if (other[i] > heap[0]) ReplaceRoot(heap, args.k, other[i]);
    }
  }
  for (int64_t last = args.k - 1; last >= 0; --last) {
    args.values[row * args.k + last] = LogitOf(heap[0]);
    args.classes[row * args.k + last] = ~static_cast<uint32_t>(heap[0]);
    ReplaceRoot(heap, last, heap[last]);
  }
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_LARGEST_H_
