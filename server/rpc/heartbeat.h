#ifndef LOSSD_SERVER_RPC_HEARTBEAT_H_
#define LOSSD_SERVER_RPC_HEARTBEAT_H_

#include <grpcpp/server.h>

#include <thread>

namespace lossd::server {

// Each of gRPC 1.51's callback threads sleeps for 100 ms after a second without work, and a request
// that comes then waits. So this sends `server` an empty one twice a second, within the process,
// until the result is destroyed.
std::jthread StartHeartbeat(grpc::Server& server);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_HEARTBEAT_H_
