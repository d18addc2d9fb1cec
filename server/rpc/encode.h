// From the engine's results to the wire.

#ifndef LOSSD_SERVER_RPC_ENCODE_H_
#define LOSSD_SERVER_RPC_ENCODE_H_

#include <vector>

#include "lossd/v1/compute.pb.h"
#include "lossd/v1/describe.pb.h"
#include "server/engine/request.h"

namespace lossd::server {

Status CopyBytes(const TensorMemory& from, std::string& to);

// With every tensor's bytes inside.
Status EncodeInline(const std::vector<CallResult>& results, v1::ComputeResponse& response);

// Returns the buffers whose bytes are to follow `header`.
std::vector<BufferPtr> EncodeHeader(const std::vector<CallResult>& results,
                                    v1::ComputeResponse& header);

v1::DescribeResponse Describe(const Pools& pools);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_ENCODE_H_
