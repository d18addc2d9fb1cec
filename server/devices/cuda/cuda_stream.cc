#include "server/devices/cuda/cuda_stream.h"

#include <algorithm>
#include <utility>

#include "common/macros.h"
#include "kernels/cuda/any_kernel.h"

namespace lossd::server {
namespace {

constexpr size_t kLandingBytes = 128 << 10;
constexpr int64_t kMostPreloadedBytes = 16 << 10;

}  // namespace

cudaError_t CudaStream::Start() {
  int has_limit = 0;
  LOSSD_CUDA_TRY(cudaDeviceGetAttribute(&has_limit, cudaDevAttrKernelExecTimeout, gpu_.ordinal()));
  limits_kernel_time_ = has_limit != 0;
  LOSSD_CUDA_TRY(gpu_.NewPinned(landing_, kLandingBytes));
  LOSSD_CUDA_TRY(gpu_.NewStream(stream_));
  return tensor_cores_.Start(stream_, gpu_.ordinal());
}

std::string CudaStream::Description() const {
  return tensor_cores_.Description() +
         (limits_kernel_time_ ? ", with a time limit on kernels (products run in pieces)" : "");
}

int64_t CudaStream::ScratchBytes(const Kernel& kernel) const {
  return kernels::cuda::ScratchBytesOfAny(kernel, multiprocessors_);
}

void CudaStream::Launch(const Kernel& kernel, Scratch scratch) {
  QueueReads();
  const auto* const product = std::get_if<kernels::Product>(&kernel);
  if (product != nullptr && limits_kernel_time_) return LaunchInPieces(*product, scratch);
  LaunchWhole(kernel, scratch);
}

void CudaStream::LaunchWhole(const Kernel& kernel, Scratch scratch) {
  Queue("launching a kernel", [&] {
    return kernels::cuda::LaunchAny(
        kernel, {stream_, multiprocessors_, scratch.data(), std::ssize(scratch), &tensor_cores_});
  });
}

// A GPU with a display ends a kernel after a few seconds, with a sticky error. A product's work
// grows faster than its memory, so it could take that long. Its rows do not depend on each other.
void CudaStream::LaunchInPieces(const kernels::Product& product, Scratch scratch) {
  constexpr int64_t kTermsForEachMultiprocessor = int64_t{1} << 28;  // Some milliseconds.
  constexpr int64_t kSquareRows = 128;  // Fewer would leave a block's threads idle.
  const int64_t fitting = kTermsForEachMultiprocessor * multiprocessors_ /
                          std::max<int64_t>(product.columns, 1) /
                          std::max<int64_t>(product.depth, 1);
  const int64_t step = std::max<int64_t>(fitting / kSquareRows, 1) * kSquareRows;
  for (int64_t first = 0; first < product.rows; first += step) {
    const kernels::Matrix& left = product.left;
    kernels::Product piece = product;
    piece.rows = std::min(step, product.rows - first);
    piece.left.values.data = static_cast<const std::byte*>(left.values.data) +
                             first * left.row_stride * ElementSize(left.values.type);
    piece.out.data = static_cast<std::byte*>(product.out.data) +
                     first * product.columns * ElementSize(product.out.type);
    if (piece.carried != nullptr) piece.carried += first * product.columns;
    LaunchWhole(piece, scratch);
  }
}

void CudaStream::ReadWord(const int64_t* from, int64_t& to) {
  Read(reinterpret_cast<const std::byte*>(from), std::as_writable_bytes(std::span(&to, 1)));
}

void CudaStream::Preload(Buffer& buffer) {
  if (buffer.size() == 0 || buffer.size() > kMostPreloadedBytes) return;
  buffer.preloaded.resize(buffer.size());
  Read(buffer.address(), buffer.preloaded);
}

void CudaStream::Read(const std::byte* from, std::span<std::byte> to) {
  if (queued_bytes_ + unqueued_.size() + to.size() > kLandingBytes) launches_ = Finish();
  // One copy may not span two allocations.
  const bool may_start_buffer = reinterpret_cast<uintptr_t>(from) % kDeviceAlignment == 0;
  if (may_start_buffer || from != unqueued_.data() + unqueued_.size()) QueueReads();
  unqueued_ = {from - unqueued_.size(), unqueued_.size() + to.size()};
  readers_.push_back(to);
}

void CudaStream::QueueReads() {
  if (unqueued_.empty()) return;
  Queue("reading a result", [&] {
    return cudaMemcpyAsync(landing_ + queued_bytes_, unqueued_.data(), unqueued_.size(),
                           cudaMemcpyDeviceToHost, stream_);
  });
  queued_bytes_ += std::exchange(unqueued_, {}).size();
}

// Waits even after a failed launch, since those before it still use their buffers.
Status CudaStream::Finish() {
  QueueReads();
  queued_bytes_ = 0;
  Status launches = std::exchange(launches_, Ok{});
  const std::vector<std::span<std::byte>> readers = std::exchange(readers_, {});
  if (!std::exchange(busy_, false)) return launches;
  LOSSD_RETURN_IF_ERROR(gpu_.Try("running a kernel", [&] { return Gpu::Wait(stream_); }));
  const std::byte* landed = landing_;
  for (const std::span<std::byte> reader : readers) {
    std::copy_n(landed, reader.size(), reader.begin());
    landed += reader.size();
  }
  return launches;
}

void CudaStream::Queue(const char* doing, absl::FunctionRef<cudaError_t()> calls) {
  if (!launches_.ok()) return;
  launches_ = gpu_.Try(doing, [&] {
    if (!std::exchange(busy_, true)) LOSSD_CUDA_TRY(gpu_.LeadTo(stream_));
    return calls();
  });
}

}  // namespace lossd::server
