#include "server/rpc/stall_watch.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace lossd::server {

StallWatch::StallWatch(Clock::duration timeout)
    : timeout_(timeout), watcher_([this] { Watch(); }) {}

StallWatch::~StallWatch() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stopping_set_.notify_one();
  watcher_.join();
}

void StallWatch::Restart(Call& call) {
  const std::lock_guard lock(mutex_);
  deadlines_[&call] = Clock::now() + timeout_;
}

void StallWatch::Stop(Call& call) {
  const std::lock_guard lock(mutex_);
  deadlines_.erase(&call);
}

void StallWatch::Watch() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto first =
        std::ranges::min_element(deadlines_, {}, [](const auto& entry) { return entry.second; });
    // No deadline that is set from now on can come before one timeout has passed.
    const Clock::time_point next =
        first == deadlines_.end() ? Clock::now() + timeout_ : first->second;
    if (next > Clock::now() || first == deadlines_.end()) {
      stopping_set_.wait_until(lock, next);
      continue;
    }
    Call& stalled = *deadlines_.extract(first).key();
    spdlog::warn("cancelling a stream from {}, which has stalled for --stall_timeout",
                 stalled.peer());
    stalled.TryCancel();  // Under the lock, so that the call cannot be done meanwhile.
  }
}

}  // namespace lossd::server
