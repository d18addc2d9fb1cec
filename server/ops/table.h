// The rows of 'weight' that a look-up names, and their gradient. No cut lets a bag be summed in
// parts, so GPUs send their distinct rows home. For the gradient, the upstream goes to them.

#ifndef LOSSD_SERVER_OPS_TABLE_H_
#define LOSSD_SERVER_OPS_TABLE_H_

#include <optional>
#include <vector>

#include "server/framework/program.h"

namespace lossd::server {

class Table {
 public:
  // Bags leave the padding row out, and have a trace.
  Table(const BoundCall& call, Program& program, const kernels::Lookup& lookup, bool has_bags);

  // A look-up at home that gives the same rows.
  kernels::Lookup Fetch();

  // If it is wanted. `sum` says what is summed, over `bags` rows of upstream.
  void EmitGradient(kernels::SegmentSum sum, int64_t bags);

 private:
  // A shard's run of the sorted positions, and of the distinct rows.
  struct Share {
    RowRange positions;
    RowRange distinct;
    int64_t most_distinct;
    bool is_counted;  // Until then, the runs are the longest that they can be.
  };

  void Split();
  kernels::SegmentSum Send(kernels::SegmentSum sum, int64_t bags, Shard& shard) const;
  void Sum(kernels::SegmentSum sum, int64_t bags, std::optional<int64_t> distinct,
           Shard& shard) const;

  const BoundCall& call_;
  Program& program_;
  const kernels::Lookup lookup_;
  const bool has_bags_;
  std::vector<Shard> shards_;
  kernels::DistinctRows distinct_;  // These two are from Split.
  std::vector<Share> shares_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_TABLE_H_
