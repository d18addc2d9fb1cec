#include "server/devices/cuda/direct_copier.h"

#include <algorithm>
#include <functional>

#include "common/macros.h"
#include "kernels/cuda/launch.h"

namespace lossd::server {
namespace {

constexpr char kCopying[] = "copying a tensor";
constexpr size_t kEndBytes = 256;

struct End {
  size_t offset;
  size_t size;
  size_t staged_at;
};

// A short copy is its own end.
std::vector<End> EndsOf(size_t size) {
  if (size <= 2 * kEndBytes) return {{0, size, 0}};
  return {{0, kEndBytes, 0}, {size - kEndBytes, kEndBytes, kEndBytes}};
}

}  // namespace

cudaError_t DirectCopier::Start() {
  LOSSD_CUDA_TRY(gpu_.NewStream(stream_));
  return gpu_.NewPinned(ends_, 2 * kEndBytes);
}

Status DirectCopier::CopyWithin(const std::byte* from, std::byte* to, size_t size) {
  return gpu_.Try(kCopying, [&] {
    LOSSD_CUDA_TRY(gpu_.LeadTo(stream_));
    LOSSD_CUDA_TRY(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream_));
    return Gpu::Wait(stream_);
  });
}

// The ends are compared, and are spoiled first, since a reused block may have the right ones
// already. The wait for the source's ends is also that for its allocations and uploads.
Result<bool> DirectCopier::CopyFromPeer(DirectCopier& source, const std::byte* from, std::byte* to,
                                        size_t size) {
  LOSSD_ASSIGN_OR_RETURN(const std::vector<std::byte> expected, source.ReadEnds(from, size));
  const std::lock_guard lock(mutex_);
  std::ranges::transform(expected, ends_, std::bit_not());
  LOSSD_RETURN_IF_ERROR(gpu_.Try(kCopying, [&] {
    LOSSD_CUDA_TRY(gpu_.LeadTo(stream_));
    for (const End& end : EndsOf(size)) {
      LOSSD_CUDA_TRY(cudaMemcpyAsync(to + end.offset, ends_ + end.staged_at, end.size,
                                     cudaMemcpyHostToDevice, stream_));
    }
    LOSSD_CUDA_TRY(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream_));
    LOSSD_CUDA_TRY(QueueReadOfEnds(to, size));
    return Gpu::Wait(stream_);
  }));
  return std::equal(expected.begin(), expected.end(), ends_);
}

Result<std::vector<std::byte>> DirectCopier::ReadEnds(const std::byte* bytes, size_t size) {
  const std::lock_guard lock(mutex_);
  LOSSD_RETURN_IF_ERROR(gpu_.Try(kCopying, [&] {
    LOSSD_CUDA_TRY(gpu_.LeadTo(stream_));
    LOSSD_CUDA_TRY(QueueReadOfEnds(bytes, size));
    return Gpu::Wait(stream_);
  }));
  return std::vector(ends_, ends_ + std::min(size, 2 * kEndBytes));
}

cudaError_t DirectCopier::QueueReadOfEnds(const std::byte* bytes, size_t size) {
  for (const End& end : EndsOf(size)) {
    LOSSD_CUDA_TRY(cudaMemcpyAsync(ends_ + end.staged_at, bytes + end.offset, end.size,
                                   cudaMemcpyDeviceToHost, stream_));
  }
  return cudaSuccess;
}

}  // namespace lossd::server
