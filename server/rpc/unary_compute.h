#ifndef LOSSD_SERVER_RPC_UNARY_COMPUTE_H_
#define LOSSD_SERVER_RPC_UNARY_COMPUTE_H_

#include <vector>

#include "absl/functional/any_invocable.h"
#include "server/rpc/backend.h"
#include "server/rpc/unary.h"

namespace lossd::server {

using ResponsePtr = std::unique_ptr<google::protobuf::Message>;
using EncodeResults = absl::AnyInvocable<Result<ResponsePtr>(const std::vector<CallResult>&)>;

// Computes a request whose tensors and results each travel in one message. It is done with the
// request's bytes when it returns.
void ComputeUnary(const Backend& backend, Unary& call, const ComputeRequest& request,
                  EncodeResults encode);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_UNARY_COMPUTE_H_
