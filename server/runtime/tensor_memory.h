#ifndef LOSSD_SERVER_RUNTIME_TENSOR_MEMORY_H_
#define LOSSD_SERVER_RUNTIME_TENSOR_MEMORY_H_

#include <vector>

#include "server/runtime/layout.h"

namespace lossd::server {

// A tensor's bytes, in any layout. Offsets count over the whole tensor.
struct TensorMemory {
  using Allocator = absl::FunctionRef<Result<BufferPtr>(Device&, int64_t bytes)>;

  static Result<TensorMemory> Allocate(const Layout& layout, DType dtype, const Shape& shape,
                                       Allocator allocate);

  static Result<TensorMemory> AllocateToStay(const Layout& layout, DType dtype,
                                             const Shape& shape) {
    return Allocate(layout, dtype, shape,
                    [](Device& device, int64_t bytes) { return device.AllocateToStay(bytes); });
  }

  Layout layout() const;
  int64_t size() const;

  // What `device` holds of it, or null.
  BufferPtr On(const Device* device) const;

  // Its bytes, end to end: the shards, or one replica, on a healthy device if there is one.
  std::vector<BufferPtr> Pieces() const;

  // As Device's. An upload goes to every replica.
  Status Upload(ByteSpan bytes, int64_t offset) const;
  Result<SharedBytes> Download(int64_t offset, int64_t count) const;

  // These take time. The first fills `to` with the bytes from `offset` on, and the second puts
  // `count` of them at its byte `at`.
  Status CopyTo(const Buffer& to, int64_t offset) const { return CopyTo(to, 0, offset, to.size()); }
  Status CopyTo(const Buffer& to, int64_t at, int64_t offset, int64_t count) const;
  Status Read(absl::FunctionRef<Status(ByteSpan)> take) const;

  std::vector<BufferPtr> buffers;  // One for each device of the layout.
  bool is_sharded = false;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RUNTIME_TENSOR_MEMORY_H_
