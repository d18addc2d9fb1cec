#ifndef LOSSD_SERVER_DEVICES_CUDA_DIRECT_COPIER_H_
#define LOSSD_SERVER_DEVICES_CUDA_DIRECT_COPIER_H_

#include <mutex>
#include <vector>

#include "server/devices/cuda/gpu.h"

namespace lossd::server {

// Copies to a GPU from its own memory or a peer's, on a stream of its own, so that a long copy
// holds up no upload. A copy has ended when its function returns. All but Start are thread-safe.
class DirectCopier {
 public:
  explicit DirectCopier(Gpu& gpu) : gpu_(gpu) {}

  // For the `calls` of Gpu::Try.
  cudaError_t Start();

  Status CopyWithin(const std::byte* from, std::byte* to, size_t size);

  // Says whether the bytes arrived: some drivers and bus settings lose copies between peers, and
  // report no error.
  Result<bool> CopyFromPeer(DirectCopier& source, const std::byte* from, std::byte* to,
                            size_t size);

 private:
  Result<std::vector<std::byte>> ReadEnds(const std::byte* bytes, size_t size);
  cudaError_t QueueReadOfEnds(const std::byte* bytes, size_t size);

  Gpu& gpu_;
  cudaStream_t stream_ = nullptr;
  std::mutex mutex_;
  std::byte* ends_ = nullptr;  // Pinned.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_CUDA_DIRECT_COPIER_H_
