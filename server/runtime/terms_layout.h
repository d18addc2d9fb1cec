#ifndef LOSSD_SERVER_RUNTIME_TERMS_LAYOUT_H_
#define LOSSD_SERVER_RUNTIME_TERMS_LAYOUT_H_

#include "server/devices/device.h"

namespace lossd::server {

// Where kernels::RowTerms lie in one buffer, after their upstream. So a copy of it serves as well.
struct TermsLayout {
  int64_t places_at() const {
    return bounds_at + Aligned(2 * most_rows * int64_t{sizeof(int64_t)});
  }
  int64_t factors_at() const { return places_at() + Aligned(terms * int64_t{sizeof(int64_t)}); }
  int64_t bytes() const {
    return factors_at() + (has_factors ? terms * int64_t{sizeof(float)} : 0);
  }

  // From row `first` on.
  kernels::RowTerms In(const Buffer& buffer, int64_t first) const {
    const std::byte* const start = buffer.address();
    return {reinterpret_cast<const int64_t*>(start + bounds_at) + 2 * first,
            reinterpret_cast<const int64_t*>(start + places_at()),
            has_factors ? reinterpret_cast<const float*>(start + factors_at()) : nullptr,
            factors_divide, divide_by_frequency};
  }

  int64_t bounds_at;
  int64_t most_rows;
  int64_t terms;
  bool has_factors;
  bool factors_divide;
  bool divide_by_frequency;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RUNTIME_TERMS_LAYOUT_H_
