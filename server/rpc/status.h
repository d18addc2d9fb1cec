#ifndef LOSSD_SERVER_RPC_STATUS_H_
#define LOSSD_SERVER_RPC_STATUS_H_

#include <grpcpp/support/status.h>

#include "lossd/error.h"

namespace lossd::server {

// A google.rpc.Status with all of our details, cut to fit a trailer. The code is that of the first
// violation.
grpc::Status ToGrpcStatus(const Error& error);

// "OK", or the reason that ToGrpcStatus was given. For one of gRPC's own, "CANCELLED" or "OTHER".
std::string ReasonOf(const grpc::Status& status);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_STATUS_H_
