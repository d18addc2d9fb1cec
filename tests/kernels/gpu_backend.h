#ifndef LOSSD_TESTS_KERNELS_GPU_BACKEND_H_
#define LOSSD_TESTS_KERNELS_GPU_BACKEND_H_

#include <memory>
#include <string>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/tensor_cores.h"
#include "tests/kernels/backend.h"

namespace lossd::kernels {

// Throws unless `code` is success.
void CheckCuda(cudaError_t code);

// One GPU, for the thread that made it.
class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(int ordinal);
  GpuBackend(const GpuBackend&) = delete;
  GpuBackend& operator=(const GpuBackend&) = delete;
  ~GpuBackend() override;

  const std::string& name() const { return name_; }
  cudaStream_t stream() const { return context_.stream; }

  // Makes the kernels take the shapes that they would on a GPU of that size.
  void Pretend(int multiprocessors) { context_.multiprocessors = multiprocessors; }

  std::byte* Allocate(size_t size);
  void Wait();

  std::byte* Place(std::span<const std::byte> contents) override;
  Bytes Read(const std::byte* address, size_t size) override;
  void Run(const Kernel& kernel) override;
  void Clear() override;

  const cuda::TensorCores& tensor_cores() const { return *tensor_cores_; }
  void UseTensorCores(bool uses) { context_.tensor_cores = uses ? tensor_cores_.get() : nullptr; }

 private:
  std::unique_ptr<cuda::TensorCores> tensor_cores_ = std::make_unique<cuda::TensorCores>();
  std::string name_;
  cuda::LaunchContext context_;
  std::byte* pinned_ = nullptr;
  std::vector<void*> blocks_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_TESTS_KERNELS_GPU_BACKEND_H_
