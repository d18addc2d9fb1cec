// Sums of float32 rows that stay in registers. Fewer instructions for each row let the processor
// wait for more rows at once.

#ifndef LOSSD_KERNELS_CPU_REGISTER_SUMS_H_
#define LOSSD_KERNELS_CPU_REGISTER_SUMS_H_

#include "kernels/cpu/tiles.h"

namespace lossd::kernels::LOSSD_ISA {

template <int kVectors>
class RegisterSums {
 public:
  static constexpr int64_t kColumns = kVectors * kLanes;

  LOSSD_INLINE RegisterSums() {
    LOSSD_UNROLL
    for (Floats& sum : sums_) sum = 0.0F;
  }

  // Every line: leaving the rest of a row to the hardware took twice as long on an EPYC.
  static LOSSD_INLINE void Prefetch(const float* row) {
    LOSSD_UNROLL
    for (size_t i = 0; i < kColumns; i += kCacheLine / sizeof(float)) PrefetchToL1(row + i);
  }

  LOSSD_INLINE void Add(const float* row, Floats factor) {
    LOSSD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums_[v] = Fma(WholeVector::Load(row + v * kLanes), factor, sums_[v]);
  }

  LOSSD_INLINE void AddDivided(const float* row, Floats divisor) {
    LOSSD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums_[v] = sums_[v] + WholeVector::Load(row + v * kLanes) / divisor;
  }

  LOSSD_INLINE void Divide(float divisor) {
    LOSSD_UNROLL
    for (Floats& sum : sums_) sum = sum / divisor;
  }

  LOSSD_INLINE void Store(float* to) const {
    LOSSD_UNROLL
    for (int v = 0; v < kVectors; ++v) WholeVector::Store(sums_[v], to + v * kLanes);
  }

  LOSSD_INLINE void Write(FloatsOut out, int64_t start) const {
    TileWriter writer(out, {start, kColumns});
    LOSSD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      WholeVector::Store(Canonical(sums_[v]), writer.data() + v * kLanes);
  }

 private:
  Floats sums_[kVectors];
};

// Calls sum(RegisterSums, first column) over a row's whole vectors. Returns the columns covered.
template <int kVectors = 8, class Sum>
LOSSD_INLINE int64_t SumWholeVectors(int64_t width, Sum sum, int64_t column = 0) {
  for (; column + kVectors * kLanes <= width; column += kVectors * kLanes)
    sum(RegisterSums<kVectors>(), column);
  if constexpr (kVectors > 1) return SumWholeVectors<kVectors / 2>(width, sum, column);
  return column;
}

}  // namespace lossd::kernels::LOSSD_ISA

#endif  // LOSSD_KERNELS_CPU_REGISTER_SUMS_H_
