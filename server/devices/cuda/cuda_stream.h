#ifndef LOSSD_SERVER_DEVICES_CUDA_CUDA_STREAM_H_
#define LOSSD_SERVER_DEVICES_CUDA_CUDA_STREAM_H_

#include <span>
#include <string>
#include <vector>

#include "kernels/cuda/tensor_cores.h"
#include "server/devices/cuda/gpu.h"
#include "server/devices/device.h"

namespace lossd::server {

// A GPU's kernels. Only the device's own thread uses it.
class CudaStream final : public Stream {
 public:
  CudaStream(Gpu& gpu, int multiprocessors) : gpu_(gpu), multiprocessors_(multiprocessors) {}

  // For the `calls` of Gpu::Try.
  cudaError_t Start();

  // These two are thread-safe.
  std::string Description() const;
  int64_t ScratchBytes(const Kernel& kernel) const;

  void Launch(const Kernel& kernel, Scratch scratch) override;
  void ReadWord(const int64_t* from, int64_t& to) override;
  void Preload(Buffer& buffer) override;
  Status Finish() override;

 private:
  void Queue(const char* doing, absl::FunctionRef<cudaError_t()> calls);
  void LaunchWhole(const Kernel& kernel, Scratch scratch);
  void LaunchInPieces(const kernels::Product& product, Scratch scratch);
  void Read(const std::byte* from, std::span<std::byte> to);
  void QueueReads();

  Gpu& gpu_;
  const int multiprocessors_;
  bool limits_kernel_time_ = false;
  cudaStream_t stream_ = nullptr;
  kernels::cuda::TensorCores tensor_cores_;
  bool busy_ = false;
  Status launches_ = Ok{};

  // What is read lands end to end in pinned memory, and goes to its readers after the wait.
  std::byte* landing_ = nullptr;
  std::vector<std::span<std::byte>> readers_;
  size_t queued_bytes_ = 0;
  std::span<const std::byte> unqueued_;  // Neighbours, which one copy will fetch.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_CUDA_CUDA_STREAM_H_
