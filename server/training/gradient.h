// The gradient of a resident, shard by shard. These functions run in a task on `device`.

#ifndef LOSSD_SERVER_TRAINING_GRADIENT_H_
#define LOSSD_SERVER_TRAINING_GRADIENT_H_

#include <map>
#include <optional>
#include <set>

#include "server/runtime/tensor_memory.h"
#include "server/runtime/terms_layout.h"

namespace lossd::server {

// In float32: of a whole shard, or of some of its rows. It never changes once it is shared, so a
// failed request cannot leave half of its part in one.
struct Gradient {
  const float* floats() const { return reinterpret_cast<const float*>(values->address()); }
  kernels::RowTerms terms() const {
    return unsummed ? unsummed->In(*values, first) : kernels::RowTerms();
  }
  // Null if it is dense.
  const int64_t* row_numbers() const;

  BufferPtr values;
  BufferPtr rows;  // If it is sparse: a word, and then rows of the shard, in ascending order.
  int64_t count = 0;
  // The tables of one call share `rows`, and unsummed `values`. These are the rows before its own,
  // and the part of those values' bytes that is laid to it.
  int64_t first = 0;
  double share = 1;
  std::optional<TermsLayout> unsummed;  // If `values` has the terms of its rows.
  SharedBytes parked;                   // In place of dense `values`; see parking.h.
};

struct ShardTerms {
  RowRange rows;
  std::vector<Gradient> terms;  // To be added in order.
};

// What a rank's calls have given one parameter, cut as that was at the last of them.
using Terms = std::vector<ShardTerms>;

// By their parameters' incarnations.
using Gradients = std::map<std::string, Terms>;

std::set<BufferPtr> BuffersOf(const Gradients& gradients);

// The terms of a shard. They are copied to `device` if they were cut in another way.
Result<std::vector<Gradient>> TermsOfRows(const Terms& all, RowRange rows, int64_t width,
                                          Device& device, Stream& stream);

// Gives an unsummed gradient, which must be on `device`, values of its own.
Status SumTerms(Gradient& gradient, int64_t width, Device& device, Stream& stream);

// Adds `parts` in order. The sum is sparse if they all are. They may be on any device, or parked.
Result<Gradient> Sum(std::vector<Gradient> parts, Rows shard, Device& device, Stream& stream);
// As Sum, but of every row, and in new memory. There may be no parts.
Result<Gradient> DenseSum(std::vector<Gradient> parts, Rows shard, Device& device, Stream& stream);

// In new memory. `gradient` is a sum.
Result<Gradient> Scaled(Gradient gradient, float factor, int64_t width, Stream& stream);

// `latest` is not yet shared, and may be overwritten. Sparse terms are summed only once the later
// ones are as large as the first, so that the cost follows the call and not the gradient so far.
Status AddTerm(std::vector<Gradient>& terms, Gradient latest, Rows shard, Stream& stream);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_GRADIENT_H_
