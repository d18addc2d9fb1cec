#include "server/runtime/tensor_memory.h"

#include <algorithm>

#include "common/macros.h"

namespace lossd::server {
namespace {

// Where `count` bytes from `offset` on lie, in buffers that are laid end to end.
std::vector<BufferRange> RangesIn(const std::vector<BufferPtr>& pieces, int64_t offset,
                                  int64_t count) {
  std::vector<BufferRange> ranges;
  for (const BufferPtr& piece : pieces) {
    const int64_t begin = std::max<int64_t>(offset, 0);
    const int64_t end = std::min(offset + count, piece->size());
    if (begin < end) ranges.push_back({piece, begin, end - begin});
    offset -= piece->size();
  }
  return ranges;
}

}  // namespace

Result<TensorMemory> TensorMemory::Allocate(const Layout& layout, DType dtype, const Shape& shape,
                                            Allocator allocate) {
  const Rows rows = RowsOf(shape);
  TensorMemory memory = {.is_sharded = layout.is_sharded};
  for (const RowRange& range : layout.Ranges(rows.count)) {
    Device& device = *layout.devices[memory.buffers.size()];
    LOSSD_ASSIGN_OR_RETURN(memory.buffers.emplace_back(),
                           allocate(device, ByteCount(dtype, {{range.count, rows.width}})));
  }
  return memory;
}

Layout TensorMemory::layout() const {
  Layout layout = {.is_sharded = is_sharded};
  for (const BufferPtr& buffer : buffers) layout.devices.push_back(buffer->device);
  return layout;
}

int64_t TensorMemory::size() const {
  int64_t bytes = 0;
  for (const BufferPtr& piece : Pieces()) bytes += piece->size();
  return bytes;
}

BufferPtr TensorMemory::On(const Device* device) const {
  const auto found = std::ranges::find(buffers, device, &Buffer::device);
  return found == buffers.end() ? nullptr : *found;
}

std::vector<BufferPtr> TensorMemory::Pieces() const {
  if (is_sharded || buffers.size() < 2) return buffers;
  for (const BufferPtr& replica : buffers) {
    if (replica->device->IsHealthy()) return {replica};
  }
  return {buffers.front()};
}

Status TensorMemory::Upload(ByteSpan bytes, int64_t offset) const {
  if (!is_sharded) {
    for (const BufferPtr& replica : buffers)
      LOSSD_RETURN_IF_ERROR(replica->device->Upload(bytes, *replica, offset));
    return Ok{};
  }
  for (const auto& [shard, start, count] : RangesIn(buffers, offset, std::ssize(bytes))) {
    LOSSD_RETURN_IF_ERROR(shard->device->Upload(bytes.first(count), *shard, start));
    bytes = bytes.subspan(count);
  }
  return Ok{};
}

Result<SharedBytes> TensorMemory::Download(int64_t offset, int64_t count) const {
  const std::vector<BufferRange> ranges = RangesIn(Pieces(), offset, count);
  if (ranges.size() == 1)
    return ranges[0].buffer->device->Download(ranges[0].buffer, ranges[0].offset, count);
  const auto joined = std::make_shared<std::vector<std::byte>>();
  for (const BufferRange& range : ranges) {
    LOSSD_RETURN_IF_ERROR(ReadPieces(range, [&](ByteSpan piece) -> Status {
      joined->insert(joined->end(), piece.begin(), piece.end());
      return Ok{};
    }));
  }
  return SharedBytes{*joined, joined};
}

Status TensorMemory::CopyTo(const Buffer& to, int64_t at, int64_t offset, int64_t count) const {
  for (const BufferRange& range : RangesIn(Pieces(), offset, count)) {
    LOSSD_RETURN_IF_ERROR(to.device->Copy(range, to, at));
    at += range.size;
  }
  return Ok{};
}

Status TensorMemory::Read(absl::FunctionRef<Status(ByteSpan)> take) const {
  for (const BufferPtr& piece : Pieces()) LOSSD_RETURN_IF_ERROR(ReadPieces({piece}, take));
  return Ok{};
}

}  // namespace lossd::server
