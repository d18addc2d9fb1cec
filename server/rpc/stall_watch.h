#ifndef LOSSD_SERVER_RPC_STALL_WATCH_H_
#define LOSSD_SERVER_RPC_STALL_WATCH_H_

#include <grpcpp/server_context.h>

#include <chrono>
#include <map>
#include <mutex>

#include "server/runtime/timers.h"

namespace lossd::server {

// Cancels the streams whose client keeps the server waiting. They hold memory meanwhile.
// Thread-safe.
class StallWatch {
 public:
  using Clock = std::chrono::steady_clock;
  using Call = grpc::CallbackServerContext;

  explicit StallWatch(Clock::duration timeout);

  // Gives the client the timeout, from now. Stop before the call is done.
  void Restart(Call& call);
  void Stop(Call& call);

 private:
  void CancelStalled();

  const Clock::duration timeout_;
  // Recursive, since a cancellation may run the call's own callbacks.
  std::recursive_mutex mutex_;
  std::map<Call*, Clock::time_point> deadlines_;
  Timer timer_{[this] { CancelStalled(); }};
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_STALL_WATCH_H_
