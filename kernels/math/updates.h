// The optimizers' rules for one weight, which are PyTorch's. With g the scaled gradient, plus
// weight_decay * w in all but AdamW:
//
//   SGD      first = first_decay * first + first_share * g; w -= rate * first
//   Adagrad  second += g^2; w -= rate * g / (sqrt(second) + epsilon)
//   AdamW    first += first_share * (g - first)
//            second = second_decay * second + second_share * g^2
//            w = kept * w - rate * first / (sqrt(second) / second_correction + epsilon)
//
// Row-wise Adagrad has one `second` for a row, to which it adds the mean of the row's g^2.

#ifndef LOSSD_KERNELS_MATH_UPDATES_H_
#define LOSSD_KERNELS_MATH_UPDATES_H_

#include "kernels/math/rounding.h"
#include "kernels/training_primitives.h"

namespace lossd::kernels {

template <class V>
struct Trained {
  V weight;
  V first;
  V second;
};

// The row of the tensor that the gradient's row `i` belongs to.
LOSSD_INLINE int64_t RowOf(const Update& args, int64_t i) {
  return args.rows != nullptr ? args.rows[i] : i;
}

// The same for a sum, by a binary search where `out` holds only some rows.
LOSSD_INLINE int64_t RowOf(const AddRows& args, int64_t i) {
  const int64_t row = args.rows != nullptr ? args.rows[i] : i;
  if (args.out_rows == nullptr) return row;
  return LastThat(args.out_count, [&](int64_t place) { return args.out_rows[place] <= row; });
}

// The part that has a list's row `i`.
LOSSD_INLINE const UpdateList::Part& PartAt(const UpdateList& args, int64_t i) {
  return args
      .parts[LastThat(args.part_count, [&](int64_t part) { return args.parts[part].first <= i; })];
}

template <class V>
LOSSD_INLINE V WithTerm(const RowTerms& terms, V sum, V upstream, float factor) {
  return terms.factors_divide ? sum + upstream / V(factor) : Fma(upstream, V(factor), sum);
}

LOSSD_INLINE float FactorOf(const RowTerms& terms, int64_t term) {
  return terms.factors != nullptr ? terms.factors[term] : 1.0F;
}

LOSSD_INLINE bool HasElementwiseSecond(const Update& args) {
  return args.second != nullptr && args.rule != UpdateRule::kRowwiseAdagrad;
}

// A master weight counts only while it rounds to the stored one. So masters can start as zeros,
// and cannot undo a later write of the weights.
template <class V>
LOSSD_INLINE V ExactWeight(V stored, V master, V rounded_master) {
  return Select(rounded_master == stored, master, stored);
}

LOSSD_INLINE float ExactWeight(DType type, float stored, float master) {
  return ExactWeight(stored, master,
                     type == DType::kBfloat16 ? FromBfloat16(RoundToBfloat16(master))
                                              : FromFloat16(RoundToFloat16(master)));
}

template <class V>
LOSSD_INLINE V Descent(const UpdateRates& rates, V gradient, V weight) {
  const V scaled = gradient * V(rates.scale);
  return rates.weight_decay == 0.0F ? scaled : Fma(weight, V(rates.weight_decay), scaled);
}

LOSSD_INLINE float AddMeanSquare(float second, float sum_of_squares, int64_t width) {
  return Canonical(second + sum_of_squares / static_cast<float>(width));
}

// A row-wise `second` must already hold this step's share.
template <class V>
LOSSD_INLINE Trained<V> Updated(const Update& args, V gradient, Trained<V> now) {
  const UpdateRates& rates = args.rates;
  V direction = Descent(rates, gradient, now.weight);
  if (args.rule == UpdateRule::kAdamW) {
    now.weight = now.weight * V(rates.kept);
    now.first = Fma(direction - now.first, V(rates.first_share), now.first);
    now.second =
        Fma(direction * V(rates.second_share), direction, now.second * V(rates.second_decay));
    direction = now.first / (Sqrt(now.second) / V(rates.second_correction) + V(rates.epsilon));
  } else if (args.rule != UpdateRule::kSgd) {
    if (args.rule == UpdateRule::kAdagrad) now.second = Fma(direction, direction, now.second);
    direction = direction / (Sqrt(now.second) + V(rates.epsilon));
  } else if (args.first != nullptr) {
    now.first = Fma(direction, V(rates.first_share), now.first * V(rates.first_decay));
    direction = rates.nesterov ? Fma(now.first, V(rates.first_decay), direction) : now.first;
  }
  now.weight = Fma(direction, V(-rates.rate), now.weight);
  return now;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_UPDATES_H_
