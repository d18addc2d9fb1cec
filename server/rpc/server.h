#ifndef LOSSD_SERVER_RPC_SERVER_H_
#define LOSSD_SERVER_RPC_SERVER_H_

#include <chrono>
#include <memory>
#include <string>

#include "server/devices/reply_buffers.h"
#include "server/engine/request.h"
#include "server/rpc/credentials.h"

namespace lossd::server {

class Checkpoints;
class Metrics;

// How long a server that stops waits for its open requests.
inline constexpr auto kDrainTime = std::chrono::seconds(10);

struct ListenOptions {
  std::string address;  // HOST:PORT, where port 0 picks a free one, or unix:PATH.
  Security security;
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(30);
  std::chrono::milliseconds max_connection_age{};  // Zero is none.
  int64_t message_limit = 16 << 20;
  int max_connections = 4096;
  int max_streams = 1024;  // On each connection.
  bool shared_memory = false;
  int max_regions = 4096;
  int64_t buffer_limit = 128 << 20;  // Half for arriving messages, and half for ReplyBuffers.
};

// What a server serves. It keeps the references.
struct Served {
  const Pools& pools;
  Jobs& jobs;
  const ReplyBuffers& replies;
  Metrics& metrics;
  Checkpoints* checkpoints = nullptr;
  int max_queued_calls = kDefaultMaxQueuedCalls;
};

// Serves over gRPC, with reflection and the standard health service. Destruction stops it, and
// waits for that.
class Server {
 public:
  static Result<std::unique_ptr<Server>> Start(const Served& served, const ListenOptions& options);

  virtual ~Server() = default;

  // With the real port.
  virtual const std::string& address() const = 0;

  // Health checks get NOT_SERVING from now on. Requests are still served.
  virtual void ReportUnhealthy() = 0;

  // Takes no more requests, and cancels those that are open kDrainTime after the first call.
  // Returns whether all have ended within `patience`. One whose client has stopped reading its
  // socket, or whose device hangs, may never end.
  virtual bool Stop(std::chrono::milliseconds patience) = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_SERVER_H_
