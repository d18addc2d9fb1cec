// What each of the RPCs that carry tensors does with its first message.

#ifndef LOSSD_SERVER_RPC_EXCHANGES_H_
#define LOSSD_SERVER_RPC_EXCHANGES_H_

#include "server/rpc/backend.h"
#include "server/rpc/tensor_streams.h"

namespace lossd::server {

Result<Exchange> OpenCompute(const Backend& backend, const Engine& engine,
                             const v1::ComputeStreamRequest& first);
Result<Exchange> OpenPut(const Engine& engine, const v1::PutTensorStreamRequest& first);
RawWriteReactor* ServeRead(const Backend& backend, Context& context, const Result<Engine>& engine,
                           const v1::ReadTensorRequest& request);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_EXCHANGES_H_
