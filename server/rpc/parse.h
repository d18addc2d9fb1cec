#ifndef LOSSD_SERVER_RPC_PARSE_H_
#define LOSSD_SERVER_RPC_PARSE_H_

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include "lossd/error.h"

namespace lossd::server {

// Two bytes on the wire can become hundreds in a message. So this first counts a request's parts,
// which takes no memory, and refuses one that has too many.
Status ParseRequest(const grpc::ByteBuffer& bytes, google::protobuf::Message& request);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_PARSE_H_
