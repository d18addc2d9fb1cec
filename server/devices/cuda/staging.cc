#include "server/devices/cuda/staging.h"

#include <algorithm>

#include "kernels/cuda/launch.h"

namespace lossd::server {

cudaError_t Uploader::Start() {
  for (Slot& slot : slots_) {
    LOSSD_CUDA_TRY(gpu_.NewPinned(slot.bytes, kStagingSlotBytes));
    LOSSD_CUDA_TRY(gpu_.NewEvent(slot.emptied));
  }
  return cudaSuccess;
}

cudaError_t Uploader::Upload(ByteSpan bytes, std::byte* to) {
  while (!bytes.empty()) {
    const std::lock_guard lock(mutex_);
    if (used_ == kStagingSlotBytes) LOSSD_CUDA_TRY(TakeNextSlot());
    const size_t size = std::min(bytes.size(), kStagingSlotBytes - used_);
    std::byte* const staged = slots_[current_].bytes + used_;
    std::copy_n(bytes.begin(), size, staged);
    used_ += size;
    LOSSD_CUDA_TRY(cudaMemcpyAsync(to, staged, size, cudaMemcpyHostToDevice, gpu_.transfers()));
    bytes = bytes.subspan(size);
    to += size;
  }
  return cudaSuccess;
}

cudaError_t Uploader::TakeNextSlot() {
  const size_t next = (current_ + 1) % slots_.size();
  LOSSD_CUDA_TRY(cudaEventRecord(slots_[current_].emptied, gpu_.transfers()));
  LOSSD_CUDA_TRY(cudaEventSynchronize(slots_[next].emptied));
  current_ = next;
  used_ = 0;
  return cudaSuccess;
}

cudaError_t Downloader::Start() {
  LOSSD_CUDA_TRY(gpu_.NewStream(stream_));
  return gpu_.NewPinned(slot_, kStagingSlotBytes);
}

cudaError_t Downloader::Download(const std::byte* from, std::span<std::byte> to) {
  for (size_t done = 0; done < to.size(); done += kStagingSlotBytes) {
    const size_t size = std::min(to.size() - done, kStagingSlotBytes);
    const std::lock_guard lock(mutex_);
    LOSSD_CUDA_TRY(gpu_.LeadTo(stream_));
    LOSSD_CUDA_TRY(cudaMemcpyAsync(slot_, from + done, size, cudaMemcpyDeviceToHost, stream_));
    LOSSD_CUDA_TRY(Gpu::Wait(stream_));
    std::copy_n(slot_, size, &to[done]);
  }
  return cudaSuccess;
}

}  // namespace lossd::server
