// The primitives that sum, measure and apply gradients, on the terms of kernels/primitives.h.

#ifndef LOSSD_KERNELS_TRAINING_PRIMITIVES_H_
#define LOSSD_KERNELS_TRAINING_PRIMITIVES_H_

#include "kernels/primitives.h"

namespace lossd::kernels {

// A table's gradient before it is summed, which is smaller where bags have several rows. Its row i
// is what a SegmentSum makes of the terms from bounds[2 * i] to before bounds[2 * i + 1]. Term j is
// row places[j] of the upstream, times factors[j].
struct RowTerms {
  const int64_t* bounds = nullptr;
  const int64_t* places = nullptr;
  const float* factors = nullptr;  // Optional.
  bool factors_divide = false;
  bool divide_by_frequency = false;
};

// Adds each row of `in` to its row of `out`.
struct AddRows {
  const float* in = nullptr;
  const int64_t* rows = nullptr;  // Optional: the distinct rows of a tensor that `in` holds.
  int64_t count = 0;
  int64_t width = 0;
  float* out = nullptr;
  // Optional: those that `out` holds, in order; `rows` are some.
  const int64_t* out_rows = nullptr;
  int64_t out_count = 0;
  RowTerms terms;  // Optional: `in` is then their upstream.
};

// kNone takes no weights, and only writes an update's `squares`.
enum class UpdateRule : uint8_t { kSgd, kAdagrad, kRowwiseAdagrad, kAdamW, kNone };

// The numbers in the rules of kernels/math/updates.h.
struct UpdateRates {
  float scale = 1;
  float weight_decay = 0;
  float kept = 1;
  float rate = 0;
  float epsilon = 0;
  float first_decay = 0;
  float first_share = 1;
  float second_decay = 0;
  float second_share = 1;
  float second_correction = 1;
  bool nesterov = false;
};

// An optimizer's step, in place. Rows that the gradient lacks are left alone, and so is their
// state.
struct Update {
  UpdateRule rule = UpdateRule::kSgd;
  UpdateRates rates;
  const float* gradient = nullptr;
  const int64_t* rows = nullptr;  // Optional: the distinct rows that `gradient` holds.
  int64_t count = 0;
  int64_t width = 0;
  FloatsOut weights;
  float* master = nullptr;  // The weights in float32, if they have 16 bits.
  float* first = nullptr;   // For AdamW, and for SGD with momentum.
  float* second = nullptr;  // For all but SGD.
  float* squares =
      nullptr;     // Optional: the row sum of each of the gradient's rows, squared and unscaled.
  RowTerms terms;  // Optional: `gradient` is then their upstream.
};

// Updates of one rule and width, at the cost of one.
struct UpdateList {
  struct Part {
    int64_t first;  // The rows of the gradients before it.
    Update update;
  };

  const Part* parts = nullptr;
  int64_t part_count = 0;
  UpdateRule rule = UpdateRule::kSgd;
  int64_t count = 0;  // Of all their rows.
  int64_t width = 0;
  bool has_squares = false;  // Whether any part has.
};

// The row sum of each of several arrays.
struct SumEach {
  struct Array {
    const float* values;
    int64_t count;
  };

  const Array* arrays = nullptr;
  int64_t count = 0;
  int64_t* out = nullptr;  // The bits of each sum, in a word that the host can read.
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_TRAINING_PRIMITIVES_H_
