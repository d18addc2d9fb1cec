// Where a tensor is. A weight, its optimizer state and its gradients share one layout.

#ifndef LOSSD_SERVER_RUNTIME_LAYOUT_H_
#define LOSSD_SERVER_RUNTIME_LAYOUT_H_

#include <string>
#include <vector>

#include "server/devices/device.h"

namespace lossd::server {

// A tensor as shards and kernels see it. Each element of a vector is a row.
struct Rows {
  int64_t count;
  int64_t width;
};

Rows RowsOf(const Shape& shape);

struct RowRange {
  bool operator==(const RowRange&) const = default;
  int64_t end() const { return first + count; }

  int64_t first = 0;
  int64_t count = 0;
};

// One device, a replica on each of several, or a range of rows on each.
struct Layout {
  bool operator==(const Layout&) const = default;

  bool IsReplicated() const { return !is_sharded && devices.size() > 1; }
  // Whether no one buffer has all of it.
  bool IsCut() const { return is_sharded && devices.size() > 1; }

  // What each device holds. Shards are cut at multiples of kernels::kBlock, as evenly as that
  // allows, and the last ones are empty if there are too few blocks.
  std::vector<RowRange> Ranges(int64_t rows) const;

  // Such as "whole on cpu:0", or "sharded over cpu:0 and cpu:1".
  std::string Describe() const;

  std::vector<Device*> devices;
  bool is_sharded = false;
};

// Whether `rows` fit beside the residents of none of `devices`, and a cut would make them smaller.
bool NeedsShards(const std::vector<Device*>& devices, int64_t rows, int64_t row_bytes);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RUNTIME_LAYOUT_H_
