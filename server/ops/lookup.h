// What the ops that look up rows of 'weight' by the indices in 'input' share.

#ifndef LOSSD_SERVER_OPS_LOOKUP_H_
#define LOSSD_SERVER_OPS_LOOKUP_H_

#include <vector>

#include "server/framework/program.h"

namespace lossd::server {

inline constexpr char kSampleWeights[] = "per_sample_weights";

// `options`, then padding_idx, scale_grad_by_freq, sparse, max_norm and norm_type.
std::vector<OptionSpec> WithLookupOptions(std::vector<OptionSpec> options);

void CheckLookup(const BoundCall& call, Violations& violations);

// The option padding_idx, for a table of `rows`. Without it, the row is -1.
void CheckPaddingRow(const BoundOptions& options, int64_t rows, Violations& violations);
int64_t PaddingRow(const BoundOptions& options, int64_t rows);

// Launches the check of the indices. Bad ones become 0, so kernels need not wait for it. The table
// is that of a call without shards.
kernels::Lookup EmitLookup(const BoundCall& call, Program& program);

Violation ExplainIndex(const BadElement& bad, const std::string& table, int64_t rows);

// For the lengths of bags.
Violation ExplainNegativeLength(const BadElement& bad);

// The `order` of a SegmentSum over `lookup`.
const int64_t* EmitSort(Program& program, const kernels::Lookup& lookup, int64_t table_rows);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_LOOKUP_H_
