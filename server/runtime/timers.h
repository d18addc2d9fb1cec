#ifndef LOSSD_SERVER_RUNTIME_TIMERS_H_
#define LOSSD_SERVER_RUNTIME_TIMERS_H_

#include <chrono>
#include <memory>

#include "absl/functional/any_invocable.h"

namespace lossd::server {

// A callback that runs when it is due. All timers share one thread, so a callback must not wait for
// a disk, a device or a client. Declare a timer after the members that its callback uses.
// Thread-safe.
class Timer {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Timer(absl::AnyInvocable<void()> callback);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  // Cancels it, and waits for the callback if another thread is running that. So hold no lock that
  // the callback takes.
  ~Timer();

  // Has the callback run once at `time`, unless it is due sooner. It never waits for a callback, so
  // it may be called from one, and under any lock.
  void RunBy(Clock::time_point time);

 private:
  class Queue;
  struct Entry;

  const std::shared_ptr<Entry> entry_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RUNTIME_TIMERS_H_
