#include "client/cpp/gpu_tensors.h"

#include "absl/strings/str_cat.h"
#include "client/cpp/messages.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::client {

Result<const CudaContext*> GpuOf(const std::string& name, const Tensor& tensor) {
  const CudaContext* gpu = nullptr;
  if (tensor.gpu_address == nullptr || ElementCount(tensor.shape) == 0) return gpu;
  gpu = CudaContext::Holding(tensor.gpu_address);
  if (gpu != nullptr) return gpu;
  return Violation{.reason = reason::kMalformedTensor,
                   .arguments = {name},
                   .message = Quote(name) + " has a gpu_address that CUDA's driver does not know.",
                   .fix = "give the address of a GPU's memory, or the host's as its bytes."};
}

Result<const CudaContext*> ResultGpuOf(const Call& call) {
  const CudaContext* const gpu = call.results_on ? CudaContext::Of(*call.results_on) : nullptr;
  if (gpu != nullptr || !call.results_on) return gpu;
  return Violation{.reason = reason::kInvalidOption,
                   .arguments = {"results_on"},
                   .message = absl::StrCat("'results_on' is ", *call.results_on,
                                           ", but this process has no such GPU."),
                   .fix = "name one that it has, or leave it out."};
}

Result<Tensor> OnHost(const std::string& name, const Tensor& tensor, CudaContext::Stream stream,
                      HostAllocator& allocator) {
  if (tensor.gpu_address == nullptr) return tensor;
  LOSSD_ASSIGN_OR_RETURN(const CudaContext* const gpu, GpuOf(name, tensor));
  Arrivals arrivals = {allocator};
  LOSSD_ASSIGN_OR_RETURN(Tensor copy, Allocate(tensor.dtype, tensor.shape, arrivals));
  if (gpu != nullptr && !gpu->Download(arrivals.pending.back(), tensor.gpu_address, stream))
    return GpuFailure(*gpu, name);
  return copy;
}

Result<Tensor> On(const CudaContext* gpu, const std::string& name, const Tensor& tensor,
                  HostAllocator& allocator) {
  LOSSD_ASSIGN_OR_RETURN(const CudaContext* const now, GpuOf(name, tensor));
  if (gpu != nullptr && now == gpu) return tensor;
  LOSSD_ASSIGN_OR_RETURN(Tensor on_host, OnHost(name, tensor, nullptr, allocator));
  if (gpu == nullptr) return on_host;
  const std::shared_ptr<void> memory = gpu->Allocate(on_host.bytes.size());
  if (memory == nullptr || !gpu->Upload(memory.get(), on_host.bytes, nullptr))
    return GpuFailure(*gpu, name);
  return Tensor{tensor.dtype, tensor.shape, {}, memory, memory.get()};
}

Violation GpuFailure(const CudaContext& gpu, const std::string& name) {
  return {.reason = reason::kDeviceFailed,
          .arguments = {name},
          .message = absl::StrCat("in the client, GPU ", gpu.ordinal(), " failed to copy ",
                                  Quote(name), "."),
          .fix = "check its address, shape and stream, and that the GPU has room."};
}

}  // namespace lossd::client
