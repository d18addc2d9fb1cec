#ifndef LOSSD_KERNELS_CPU_GRADIENT_READER_H_
#define LOSSD_KERNELS_CPU_GRADIENT_READER_H_

#include "kernels/cpu/register_sums.h"
#include "kernels/host_kernels.h"
#include "kernels/math/updates.h"

namespace lossd::kernels::LOSSD_ISA {

// Some rows of a gradient, a tile at a time. If it comes as terms, it sums them in the L1 cache.
class GradientReader {
 public:
  // `buffer` has room for a tile.
  LOSSD_INLINE GradientReader(const float* values, const RowTerms& terms, int64_t width, Range rows,
                              float* buffer)
      : values_(values),
        terms_(terms),
        width_(width),
        last_term_(terms.bounds != nullptr && rows.begin < rows.end
                       ? terms.bounds[2 * rows.end - 1] - 1
                       : 0),
        buffer_(buffer) {}

  // How many rows it can hold at once.
  LOSSD_INLINE int64_t room() const {
    return width_ > kTile ? 1 : kTile / (width_ > 0 ? width_ : 1);
  }

  // Makes row `i` one that Read can give, in one of those places.
  LOSSD_INLINE void Hold(int64_t i, int64_t place) const {
    if (terms_.bounds != nullptr && width_ <= kTile) Sum(i, 0, width_, buffer_ + place * width_);
  }

  // A tile of a wider row is valid until the next call.
  LOSSD_INLINE const float* Read(int64_t i, int64_t place, int64_t first, int64_t count) const {
    if (terms_.bounds == nullptr) return values_ + i * width_ + first;
    if (width_ > kTile) SumOfWideRow(*this, i, first, count);
    return buffer_ + place * width_;
  }

 private:
  static constexpr int64_t kTermsAhead = 8;

  static __attribute__((noinline)) void SumOfWideRow(GradientReader copy, int64_t i, int64_t first,
                                                     int64_t count) {
    copy.Sum(i, first, count, copy.buffer_);
  }

  LOSSD_INLINE void Sum(int64_t i, int64_t first, int64_t count, float* to) const {
    const Range own = {terms_.bounds[2 * i], terms_.bounds[2 * i + 1]};
    const auto frequency = static_cast<float>(own.end - own.begin);
    const auto upstream = [&](int64_t term) LOSSD_LOOP_BODY {
      return values_ + terms_.places[term] * width_ + first;
    };
    const int64_t done = SumWholeVectors(count, [&](auto sums, int64_t column) LOSSD_LOOP_BODY {
      for (int64_t j = own.begin; j < own.end; ++j) {
        sums.Prefetch(upstream(Least(j + kTermsAhead, last_term_)) + column);
        if (terms_.factors_divide) {
          sums.AddDivided(upstream(j) + column, terms_.factors[j]);
        } else {
          sums.Add(upstream(j) + column, FactorOf(terms_, j));
        }
      }
      if (terms_.divide_by_frequency) sums.Divide(frequency);
      sums.Store(to + column);
    });
    if (done == count) return;
    const ShortVector rest = {static_cast<int>(count - done)};
    Floats sum = 0.0F;
    for (int64_t j = own.begin; j < own.end; ++j)
      sum = WithTerm(terms_, sum, rest.Load(upstream(j) + done), FactorOf(terms_, j));
    rest.Store(terms_.divide_by_frequency ? sum / frequency : sum, to + done);
  }

  const float* values_;
  RowTerms terms_;
  int64_t width_;
  int64_t last_term_;
  float* buffer_;
};

}  // namespace lossd::kernels::LOSSD_ISA

#endif  // LOSSD_KERNELS_CPU_GRADIENT_READER_H_
