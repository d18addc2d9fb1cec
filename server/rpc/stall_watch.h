#ifndef LOSSD_SERVER_RPC_STALL_WATCH_H_
#define LOSSD_SERVER_RPC_STALL_WATCH_H_

#include <grpcpp/server_context.h>

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

namespace lossd::server {

// Cancels the streams whose client keeps the server waiting. They hold memory meanwhile.
// Thread-safe.
class StallWatch {
 public:
  using Clock = std::chrono::steady_clock;
  using Call = grpc::CallbackServerContext;

  explicit StallWatch(Clock::duration timeout);
  StallWatch(const StallWatch&) = delete;
  StallWatch& operator=(const StallWatch&) = delete;
  ~StallWatch();

  // Gives the client the timeout, from now. Stop before the call is done.
  void Restart(Call& call);
  void Stop(Call& call);

 private:
  void Watch();

  const Clock::duration timeout_;
  // Recursive, since a cancellation may run the call's own callbacks.
  std::recursive_mutex mutex_;
  std::condition_variable_any stopping_set_;
  std::map<Call*, Clock::time_point> deadlines_;
  bool stopping_ = false;
  std::thread watcher_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_STALL_WATCH_H_
