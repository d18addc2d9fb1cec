#include "server/devices/cuda/gpu.h"

#include <chrono>

#include "absl/strings/str_cat.h"
#include "common/cuda_context.h"
#include "common/macros.h"
#include "kernels/cuda/launch.h"
#include "server/devices/device.h"

namespace lossd::server {

Gpu::~Gpu() {
  // What a failed GPU holds goes with the process.
  std::ignore = Try("closing", [&] {
    for (cudaStream_t stream : streams_) LOSSD_CUDA_TRY(cudaStreamSynchronize(stream));
    for (cudaStream_t stream : streams_) LOSSD_CUDA_TRY(cudaStreamDestroy(stream));
    for (cudaEvent_t event : events_) LOSSD_CUDA_TRY(cudaEventDestroy(event));
    for (void* bytes : pinned_) LOSSD_CUDA_TRY(cudaFreeHost(bytes));
    return cudaSuccess;
  });
}

Status Gpu::Health() const {
  if (!failed_) return Ok{};
  const std::lock_guard lock(mutex_);
  return DeviceFailure(name_, failure_);
}

Status Gpu::Try(const char* doing, absl::FunctionRef<cudaError_t()> calls) {
  LOSSD_RETURN_IF_ERROR(Health());
  cudaError_t code = cudaSetDevice(ordinal_);
  if (code == cudaSuccess) code = calls();
  if (code == cudaSuccess) return Ok{};

  const std::string cause =
      absl::StrCat("CUDA error ", code, " (", cudaGetErrorString(code), ") while ", doing);
  // A sticky error comes back from every later call, so this asks a harmless one.
  const cudaError_t after = transfers_ == nullptr ? cudaSuccess : cudaStreamQuery(transfers_);
  if (after != cudaSuccess && after != cudaErrorNotReady) {
    const std::lock_guard lock(mutex_);
    if (!failed_.exchange(true)) failure_ = cause;
    return DeviceFailure(name_, failure_);
  }
  if (code == cudaErrorMemoryAllocation) {
    return Violation{.reason = reason::kOutOfMemory,
                     .message = absl::StrCat(name_, " ran out of memory while ", doing, "."),
                     .fix =
                         "send less at once, or lower the server's --memory_limit to what other "
                         "programs leave of the GPU."};
  }
  return Violation{.reason = reason::kDeviceFailed,
                   .message = absl::StrCat(name_, " gave ", cause, "."),
                   .fix = "try again, or use another device."};
}

std::shared_ptr<void> Gpu::Import(const Descriptor& file, int64_t bytes) {
  const CudaContext* const context = CudaContext::Of(ordinal_);
  std::optional<Mapping> mapping = context == nullptr ? std::nullopt : context->Import(file, bytes);
  if (!mapping) return nullptr;
  std::byte* const address = mapping->bytes.data();
  const std::lock_guard lock(mutex_);
  for (const auto& [peer, is_open] : open_to_) {
    if (is_open && !context->Grant(mapping->bytes, peer)) return nullptr;
  }
  imports_[address] = bytes;
  return {address, [self = shared_from_this(),
                    owner = std::move(mapping->owner)](std::byte* mapped) mutable {
            // A call that has failed may have left a copy from it.
            std::ignore = self->Try("unmapping", [&] { return Wait(self->transfers_); });
            std::unique_lock unlisting(self->mutex_);
            self->imports_.erase(mapped);
            unlisting.unlock();
            owner.reset();
          }};
}

cudaError_t Gpu::Start(int64_t budget) {
  LOSSD_CUDA_TRY(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync));
  LOSSD_CUDA_TRY(NewStream(transfers_));
  LOSSD_CUDA_TRY(NewEvent(transferred_));
  LOSSD_CUDA_TRY(cudaDeviceGetDefaultMemPool(&pool_, ordinal_));
  // Else the pool gives its free memory back at every wait, and the next call maps it again.
  auto threshold = static_cast<uint64_t>(budget);
  return cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &threshold);
}

cudaError_t Gpu::NewStream(cudaStream_t& stream) {
  LOSSD_CUDA_TRY(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  streams_.push_back(stream);
  return cudaSuccess;
}

cudaError_t Gpu::NewEvent(cudaEvent_t& event) {
  LOSSD_CUDA_TRY(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync));
  events_.push_back(event);
  return cudaSuccess;
}

cudaError_t Gpu::NewPinned(std::byte*& bytes, size_t size) {
  void* address = nullptr;
  LOSSD_CUDA_TRY(cudaHostAlloc(&address, size, cudaHostAllocDefault));
  pinned_.push_back(address);
  bytes = static_cast<std::byte*>(address);
  return cudaSuccess;
}

cudaError_t Gpu::Allocate(void*& address, size_t size) {
  ++pool_uses_;
  const cudaError_t code = cudaMallocAsync(&address, size, transfers_);
  if (code != cudaErrorMemoryAllocation) return code;
  // The memory may be waiting to be freed, or be held by the pool in pieces of other sizes.
  LOSSD_CUDA_TRY(Trim());
  return cudaMallocAsync(&address, size, transfers_);
}

cudaError_t Gpu::Free(void* address) {
  const cudaError_t code = cudaFreeAsync(address, transfers_);
  ++pool_uses_;
  return code;
}

// The pool counts a block as free only once the host has waited for that.
cudaError_t Gpu::Trim() {
  LOSSD_CUDA_TRY(cudaStreamSynchronize(transfers_));
  return cudaMemPoolTrimTo(pool_, 0);
}

cudaError_t Gpu::Wait(cudaStream_t stream) {
  // Waking a thread takes tens of microseconds, which is little beside this.
  constexpr auto kLongestSpin = std::chrono::microseconds(500);
  const auto end = std::chrono::steady_clock::now() + kLongestSpin;
  do {
    if (const cudaError_t code = cudaStreamQuery(stream); code != cudaErrorNotReady) return code;
  } while (std::chrono::steady_clock::now() < end);
  return cudaStreamSynchronize(stream);
}

// Threads share the event: if another records it in between, this only waits for more.
cudaError_t Gpu::LeadTo(cudaStream_t stream) {
  LOSSD_CUDA_TRY(cudaEventRecord(transferred_, transfers_));
  return cudaStreamWaitEvent(stream, transferred_, cudaEventWaitDefault);
}

// A pool has its own grants, which cudaDeviceEnablePeerAccess does not touch. A refusal is no
// fault: the copy then goes through the host.
bool Gpu::OpenTo(const Gpu& peer) {
  const std::lock_guard lock(mutex_);
  const auto [known, is_new] = open_to_.try_emplace(peer.ordinal_, false);
  if (!is_new) return known->second;
  int joined = 0;
  cudaMemAccessDesc grant = {};
  grant.location.type = cudaMemLocationTypeDevice;
  grant.location.id = peer.ordinal_;
  grant.flags = cudaMemAccessFlagsProtReadWrite;
  known->second = cudaDeviceCanAccessPeer(&joined, peer.ordinal_, ordinal_) == cudaSuccess &&
                  joined != 0 && cudaMemPoolSetAccess(pool_, &grant, 1) == cudaSuccess;
  for (const auto& [address, size] : imports_)
    known->second =
        known->second && CudaContext::Of(ordinal_)->Grant({address, size}, peer.ordinal_);
  return known->second;
}

}  // namespace lossd::server
