// The `Row` of kernels/math/row.h.

#ifndef LOSSD_KERNELS_REFERENCE_ROW_H_
#define LOSSD_KERNELS_REFERENCE_ROW_H_

#include "kernels/math/elements.h"
#include "kernels/math/row.h"
#include "kernels/reference/row_sum.h"

namespace lossd::kernels::reference {

template <int kInputs>
class Row {
 public:
  explicit Row(const RowOperands& operands) : operands_(operands) {}

  template <class... Terms>
  Several<float, sizeof...(Terms)> Sums(Terms... terms) const {
    return {RowSum(operands_.width, [&](int64_t i) { return terms(At(i)); })...};
  }

  template <class... Terms>
  Several<float, sizeof...(Terms)> Maxima(Terms... terms) const {
    const auto maximum = [&](auto term) {
      float largest = -kInfinity;
      for (int64_t i = 0; i < operands_.width; ++i)
        largest = term(At(i)) > largest ? term(At(i)) : largest;
      return largest;
    };
    return {maximum(terms)...};
  }

  template <class Gradients>
  void Write(Gradients gradients) const {
    for (int64_t i = 0; i < operands_.width && HasGradient(operands_); ++i)
      Put(i, gradients(At(i)));
  }

 private:
  Elements<float, kInputs> At(int64_t i) const {
    Elements<float, kInputs> x;
    x.position = static_cast<float>(i);
    for (int n = 0; n < kInputs; ++n)
      x[n] = Load(operands_.inputs[n], operands_.input_starts[n] + i);
    return x;
  }

  void Put(int64_t i, const Several<float, kInputs>& gradients) const {
    for (int n = 0; n < kInputs; ++n)
      Store(operands_.gradients[n], operands_.start + i, gradients[n]);
  }

  const RowOperands operands_;
};

}  // namespace lossd::kernels::reference

#endif  // LOSSD_KERNELS_REFERENCE_ROW_H_
