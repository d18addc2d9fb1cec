// The option `precision`, and operands that are rounded for the exact products that it asks for.

#ifndef LOSSD_SERVER_OPS_PRECISION_H_
#define LOSSD_SERVER_OPS_PRECISION_H_

#include <vector>

#include "server/framework/program.h"

namespace lossd::server {

OptionSpec PrecisionOption();

// Of each operand: 1 at `medium`, 2 at `high`, and 0 at `highest`, which rounds nothing.
int SlicesOf(const BoundCall& call);

// A product of no depth still has one, empty segment, which stores the bias.
int64_t SegmentsOf(int64_t depth);
RowRange SegmentOf(int64_t depth, int64_t segment);

// Gives that many bytes of a workspace.
using Allocator = absl::FunctionRef<void*(int64_t bytes)>;

inline auto AllocatorOf(Site& site) {
  return [&site](int64_t bytes) { return site.Workspace<std::byte>(bytes); };
}

// [lines, depth].
struct Lines {
  kernels::Matrix values;
  int64_t count = 0;
  int64_t depth = 0;
  bool is_gradient = false;
};

// Room for each segment of some lines. It holds only addresses and sizes.
class RoundedLines {
 public:
  RoundedLines() = default;
  RoundedLines(Allocator allocate, int slices, int64_t most_lines, int64_t most_depth);

  kernels::Rounded Segment(const Lines& lines, int64_t segment) const;
  kernels::RoundLines Round(const Lines& lines, int64_t segment) const;
  void RoundAll(const Lines& lines, std::vector<Kernel>& kernels) const;

 private:
  kernels::Rounded largest_;  // The first segment.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_PRECISION_H_
