// Between tensors on a GPU and on the host, where the server cannot share the GPU's memory.

#ifndef LOSSD_CLIENT_CPP_GPU_TENSORS_H_
#define LOSSD_CLIENT_CPP_GPU_TENSORS_H_

#include <string>

#include "common/cuda_context.h"
#include "common/host_allocator.h"
#include "lossd/client.h"

namespace lossd::client {

// Null for a tensor on the host, and for an empty one.
Result<const CudaContext*> GpuOf(const std::string& name, const Tensor& tensor);
Result<const CudaContext*> ResultGpuOf(const Call& call);

// Each gives the tensor itself if it is there already. `gpu` may be null, for the host.
Result<Tensor> OnHost(const std::string& name, const Tensor& tensor, CudaContext::Stream stream,
                      HostAllocator& allocator);
Result<Tensor> On(const CudaContext* gpu, const std::string& name, const Tensor& tensor,
                  HostAllocator& allocator);

Violation GpuFailure(const CudaContext& gpu, const std::string& name);

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_CPP_GPU_TENSORS_H_
