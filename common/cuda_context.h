// What sharing a GPU's memory needs of CUDA's driver. That is loaded when it is first asked for, so
// nothing here needs CUDA to build or to start.

#ifndef LOSSD_COMMON_CUDA_CONTEXT_H_
#define LOSSD_COMMON_CUDA_CONTEXT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "common/side_socket.h"

namespace lossd {

// A GPU's primary context, which CUDA's runtime uses too. It lasts as long as the process. Each
// function gives false, null or nothing if the driver refuses. Thread-safe.
class CudaContext {
 public:
  using Stream = void*;  // A cudaStream_t.

  static const CudaContext* Of(int ordinal);
  static const CudaContext* Holding(const void* address);

  int ordinal() const { return ordinal_; }
  // In hexadecimal. Unlike the ordinal, it is the same in every process.
  const std::string& uuid() const { return uuid_; }

  // At least `size` bytes, which another process can map from `file`. The memory lasts while either
  // has it mapped. Drop a mapping only once the GPU has finished with it.
  std::optional<Mapping> Export(size_t size, Descriptor& file) const;
  std::optional<Mapping> Import(const Descriptor& file, size_t size) const;
  // Lets the GPU of that ordinal use a whole mapping.
  bool Grant(std::span<std::byte> mapping, int ordinal) const;

  // Dropping it waits for the GPU.
  std::shared_ptr<void> Allocate(size_t size) const;

  // Within this GPU. It is only queued.
  bool Copy(void* to, const void* from, size_t size, Stream stream) const;
  // These two wait for the stream.
  bool Upload(void* to, std::span<const std::byte> from, Stream stream) const;
  bool Download(std::span<std::byte> to, const void* from, Stream stream) const;

  bool Wait(Stream stream) const;
  bool WaitForEveryStream() const;

 private:
  CudaContext(int ordinal, void* context, std::string uuid)
      : ordinal_(ordinal), context_(context), uuid_(std::move(uuid)) {}

  // Calls the driver's function of that name, in this context.
  template <class... Arguments>
  bool Call(const char* name, Arguments... arguments) const;

  std::optional<Mapping> Map(uint64_t handle, size_t size) const;

  const int ordinal_;
  void* const context_;
  const std::string uuid_;
};

}  // namespace lossd

#endif  // LOSSD_COMMON_CUDA_CONTEXT_H_
