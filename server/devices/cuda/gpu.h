#ifndef LOSSD_SERVER_DEVICES_CUDA_GPU_H_
#define LOSSD_SERVER_DEVICES_CUDA_GPU_H_

#include <cuda_runtime_api.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/descriptor.h"
#include "lossd/error.h"

namespace lossd::server {

// One GPU's CUDA objects and health. Buffers share it, since they may outlive their device.
//
// Allocations, uploads and frees go in order on the transfer stream, which never waits for a
// kernel. Any other stream follows that one before it touches memory, and ends its work before the
// memory is let go. Thread-safe, except for Start and the New functions.
class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  Gpu(std::string name, int ordinal) : name_(std::move(name)), ordinal_(ordinal) {}
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  int ordinal() const { return ordinal_; }
  cudaStream_t transfers() const { return transfers_; }
  Status Health() const;

  // Makes this the thread's GPU, and makes CUDA `calls`. A failure is OUT_OF_MEMORY or
  // DEVICE_FAILED, and ends the GPU's health only if CUDA has made it sticky. `doing` reads on from
  // "while ".
  Status Try(const char* doing, absl::FunctionRef<cudaError_t()> calls);

  // As Device's.
  std::shared_ptr<void> Import(const Descriptor& file, int64_t bytes);

  // Grows with each allocation and each free.
  uint64_t pool_uses() const { return pool_uses_; }

  // The rest are for the `calls` of Try.

  // Makes the transfer stream, and keeps up to `budget` bytes in the memory pool.
  cudaError_t Start(int64_t budget);

  // These live as long as this does.
  cudaError_t NewStream(cudaStream_t& stream);
  cudaError_t NewEvent(cudaEvent_t& event);
  cudaError_t NewPinned(std::byte*& bytes, size_t size);

  cudaError_t Allocate(void*& address, size_t size);
  cudaError_t Free(void* address);
  // Gives the pool's free memory back to the system.
  cudaError_t Trim();

  // Spins for a short wait, and sleeps through a long one.
  static cudaError_t Wait(cudaStream_t stream);

  // Makes `stream`, of any GPU, wait for the transfers so far.
  cudaError_t LeadTo(cudaStream_t stream);

  // Lets another GPU read this one's memory directly, and what it imports, if the hardware can.
  bool OpenTo(const Gpu& peer);

 private:
  const std::string name_;
  const int ordinal_;
  cudaStream_t transfers_ = nullptr;
  cudaEvent_t transferred_ = nullptr;
  cudaMemPool_t pool_ = nullptr;
  std::vector<cudaStream_t> streams_;
  std::vector<cudaEvent_t> events_;
  std::vector<void*> pinned_;

  std::atomic<uint64_t> pool_uses_ = 0;
  std::atomic<bool> failed_ = false;
  mutable std::mutex mutex_;
  std::string failure_;
  std::map<int, bool> open_to_;
  std::map<std::byte*, size_t> imports_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_CUDA_GPU_H_
