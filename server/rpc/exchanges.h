// What each of the RPCs that carry tensors does with its header.

#ifndef LOSSD_SERVER_RPC_EXCHANGES_H_
#define LOSSD_SERVER_RPC_EXCHANGES_H_

#include "server/rpc/backend.h"
#include "server/rpc/tensor_streams.h"

namespace lossd::server {

Result<Exchange> OpenCompute(const Backend& backend, const grpc::ByteBuffer& bytes);
Result<Exchange> OpenPut(const Engine& engine, const grpc::ByteBuffer& bytes);
void StartRead(const Backend& backend, const grpc::ByteBuffer& bytes, Respond respond);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_EXCHANGES_H_
