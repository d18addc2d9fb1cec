#ifndef LOSSD_CLIENT_CPP_STREAMED_COMPUTE_H_
#define LOSSD_CLIENT_CPP_STREAMED_COMPUTE_H_

#include <vector>

#include "client/cpp/messages.h"

namespace lossd::client {

// A request whose tensors are all marked as streamed.
struct Draft {
  v1::ComputeRequest request;
  std::vector<Outgoing> outgoing;
  const CudaContext* result_gpu = nullptr;  // Where a region for its results is to be.
};

// With every tensor's bytes inside.
Result<v1::ComputeRequest> WholeRequest(const Connection& connection, const Draft& draft);

// One try. Large tensors go through shared memory, if the server has it.
Result<std::vector<CallResult>> ComputeStreamed(const Connection& connection,
                                                grpc::ClientContext& context, const Draft& draft);

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_CPP_STREAMED_COMPUTE_H_
