#include "tests/kernels/gpu_backend.h"

#include <algorithm>
#include <stdexcept>

#include "kernels/cuda/any_kernel.h"

namespace lossd::kernels {
namespace {

constexpr size_t kPinnedBytes = 4 << 20;

}  // namespace

void CheckCuda(cudaError_t code) {
  if (code == cudaSuccess) return;
  throw std::runtime_error("CUDA error " + std::to_string(code) + ": " + cudaGetErrorString(code));
}

GpuBackend::GpuBackend(int ordinal) {
  CheckCuda(cudaSetDevice(ordinal));
  cudaDeviceProp properties = {};
  CheckCuda(cudaGetDeviceProperties(&properties, ordinal));
  name_ = properties.name;
  context_.multiprocessors = properties.multiProcessorCount;
  CheckCuda(cudaStreamCreateWithFlags(&context_.stream, cudaStreamNonBlocking));
  CheckCuda(cudaHostAlloc(reinterpret_cast<void**>(&pinned_), kPinnedBytes, cudaHostAllocDefault));
  cudaMemPool_t pool = nullptr;
  uint64_t keep_all = UINT64_MAX;  // As the server does.
  CheckCuda(cudaDeviceGetDefaultMemPool(&pool, ordinal));
  CheckCuda(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all));
  CheckCuda(tensor_cores_->Start(context_.stream, ordinal));
  UseTensorCores(true);
}

// These fail only after a failure that has been thrown already.
GpuBackend::~GpuBackend() {
  tensor_cores_.reset();
  cudaStreamDestroy(context_.stream);
  cudaFreeHost(pinned_);
}

std::byte* GpuBackend::Allocate(size_t size) {
  CheckCuda(cudaMallocAsync(&blocks_.emplace_back(), std::max<size_t>(size, 1), stream()));
  return static_cast<std::byte*>(blocks_.back());
}

void GpuBackend::Wait() { CheckCuda(cudaStreamSynchronize(stream())); }

std::byte* GpuBackend::Place(std::span<const std::byte> contents) {
  std::byte* const block = Allocate(contents.size());
  for (size_t done = 0; done < contents.size(); done += kPinnedBytes) {
    const size_t size = std::min(kPinnedBytes, contents.size() - done);
    std::copy_n(&contents[done], size, pinned_);
    CheckCuda(cudaMemcpyAsync(block + done, pinned_, size, cudaMemcpyHostToDevice, stream()));
    Wait();
  }
  return block;
}

Bytes GpuBackend::Read(const std::byte* address, size_t size) {
  Bytes bytes;
  while (bytes.size() < size) {
    const size_t piece = std::min(kPinnedBytes, size - bytes.size());
    CheckCuda(
        cudaMemcpyAsync(pinned_, address + bytes.size(), piece, cudaMemcpyDeviceToHost, stream()));
    Wait();
    bytes.insert(bytes.end(), pinned_, pinned_ + piece);
  }
  return bytes;
}

void GpuBackend::Run(const Kernel& kernel) {
  cuda::LaunchContext context = context_;
  const int64_t scratch_bytes = cuda::ScratchBytesOfAny(kernel, context.multiprocessors);
  context.scratch_bytes = scratch_bytes;
  if (scratch_bytes > 0)
    CheckCuda(cudaMallocAsync(reinterpret_cast<void**>(&context.scratch), scratch_bytes, stream()));
  CheckCuda(cuda::LaunchAny(kernel, context));
  if (scratch_bytes > 0) CheckCuda(cudaFreeAsync(context.scratch, stream()));
}

void GpuBackend::Clear() {
  for (void* block : blocks_) CheckCuda(cudaFreeAsync(block, stream()));
  blocks_.clear();
  Wait();
}

}  // namespace lossd::kernels
