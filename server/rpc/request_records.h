#ifndef LOSSD_SERVER_RPC_REQUEST_RECORDS_H_
#define LOSSD_SERVER_RPC_REQUEST_RECORDS_H_

#include <grpcpp/support/server_interceptor.h>

#include <memory>

#include "server/monitor/metrics.h"

namespace lossd::server {

// Gives each request of lossd's services an id, and logs and counts it when it ends. Each
// holds a copy of `presence` until gRPC is done with it.
std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> RecordRequests(
    Metrics& metrics, std::weak_ptr<void> presence);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_REQUEST_RECORDS_H_
