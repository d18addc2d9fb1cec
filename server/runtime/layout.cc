#include "server/runtime/layout.h"

#include <algorithm>

#include "common/text.h"
#include "kernels/math/lane.h"
#include "server/devices/pools.h"

namespace lossd::server {

Rows RowsOf(const Shape& shape) {
  if (shape.empty()) return {1, 1};
  return {shape[0], ElementCount(std::span(shape).subspan(1))};
}

std::vector<RowRange> Layout::Ranges(int64_t rows) const {
  std::vector<RowRange> ranges(devices.size(), {0, rows});
  if (!is_sharded) return ranges;
  const int64_t blocks = kernels::CeilDiv(rows, kernels::kBlock);
  const int64_t holders = std::clamp<int64_t>(blocks, 1, std::ssize(devices));
  const auto start = [&](int64_t shard) {
    return std::min(rows, blocks * shard / holders * kernels::kBlock);
  };
  for (int64_t shard = 0; shard < std::ssize(ranges); ++shard)
    ranges[shard] = {start(shard), start(shard + 1) - start(shard)};
  return ranges;
}

std::string Layout::Describe() const {
  return (IsCut() ? "sharded over " : "whole on ") + JoinWords(NamesOf(devices));
}

bool NeedsShards(const std::vector<Device*>& devices, int64_t rows, int64_t row_bytes) {
  const auto has_room = [&](const Device* device) {
    const MemoryBudget::Usage usage = device->memory().usage();
    return ElementCount({{rows, row_bytes}}) <= usage.limit - usage.resident;
  };
  return devices.size() > 1 && rows > kernels::kBlock && std::ranges::none_of(devices, has_room);
}

}  // namespace lossd::server
