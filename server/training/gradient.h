// The gradient of a resident. These functions run in a task on `device`, and wait for their
// kernels.

#ifndef LOSSD_SERVER_TRAINING_GRADIENT_H_
#define LOSSD_SERVER_TRAINING_GRADIENT_H_

#include <map>

#include "server/devices/device.h"

namespace lossd::server {

// A tensor as the kernels see it.
struct Rows {
  int64_t count;
  int64_t width;
};

// A vector is one row.
Rows RowsOf(const Shape& shape);

// In float32: of a whole tensor, or of some of its rows. It never changes once it is shared, so a
// failed request cannot leave half of its part in one.
struct Gradient {
  const float* floats() const { return reinterpret_cast<const float*>(values->address()); }
  // Null if it is dense.
  const int64_t* row_numbers() const;

  BufferPtr values;
  BufferPtr rows;  // If it is sparse: `count`, then that many rows, in ascending order.
  int64_t count = 0;
};

// What a rank's calls have given one parameter, to be added in order.
using Terms = std::vector<Gradient>;

// By their parameters' incarnations.
using Gradients = std::map<std::string, Terms>;

std::vector<BufferPtr> BuffersOf(const Gradients& gradients);

// From what a call wrote. `rows` may be null.
Result<Gradient> MakeGradient(BufferPtr values, BufferPtr rows, const Shape& shape);

// Adds `parts` in order. The sum is sparse if they all are. They may be on any device.
Result<Gradient> Sum(std::vector<Gradient> parts, const Shape& shape, Device& device,
                     Stream& stream);

// `latest` is not yet shared, and may be overwritten. Sparse terms are summed only once the later
// ones are as large as the first, so that the cost follows the call and not the gradient so far.
Status AddTerm(Terms& terms, Gradient latest, const Shape& shape, Stream& stream);

Result<float> Norm(const Gradient& gradient, const Shape& shape, Stream& stream);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_GRADIENT_H_
