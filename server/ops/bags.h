// What the ops that reduce bags of rows share.

#ifndef LOSSD_SERVER_OPS_BAGS_H_
#define LOSSD_SERVER_OPS_BAGS_H_

#include <optional>

#include "server/framework/program.h"

namespace lossd::server {

OptionSpec BagModeOption(std::vector<std::string> modes);

// `bags` is -1 where the offsets lack even their last.
void CheckBags(const BoundCall& call, int64_t bags, Violations& violations);

// Both are null for a call with neither 'lengths' nor 'offsets'.
struct BagBounds {
  const int64_t* starts = nullptr;
  const int64_t* first_bad = nullptr;
};
BagBounds EmitBounds(const BoundCall& call, Program& program, int64_t bags);

// Launches the output, of `shape`, and the gradient of per-sample weights. `bag` has the look-up
// and the bounds, and `fetch` gives that look-up with its rows at hand. If any gradient is wanted,
// it returns what a table's sums.
std::optional<kernels::SegmentSum> EmitBags(const BoundCall& call, Program& program,
                                            kernels::Bag bag, const Shape& shape,
                                            absl::FunctionRef<kernels::Lookup()> fetch);

// For the gradient of `bags` whose mode is not 'max', if that is to stay on the server.
TermsLayout LayOutTerms(const BoundCall& call, int64_t bags, int64_t width, int64_t most_rows);

// Keeps the terms of `sum` as the gradient of `argument`, for a step to sum as it applies them.
// Returns the slots of its rows.
const int64_t* EmitTerms(Shard& shard, const std::string& argument, kernels::SegmentSum sum,
                         int64_t bags, const TermsLayout& layout);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_BAGS_H_
