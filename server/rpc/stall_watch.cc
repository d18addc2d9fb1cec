#include "server/rpc/stall_watch.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace lossd::server {

StallWatch::StallWatch(Clock::duration timeout) : timeout_(timeout) {
  timer_.RunBy(Clock::now() + timeout_);
}

void StallWatch::Restart(Call& call) {
  const std::lock_guard lock(mutex_);
  deadlines_[&call] = Clock::now() + timeout_;
}

void StallWatch::Stop(Call& call) {
  const std::lock_guard lock(mutex_);
  deadlines_.erase(&call);
}

void StallWatch::CancelStalled() {
  const std::lock_guard lock(mutex_);
  // No deadline that is set from now on can come sooner, so Restart need not set the timer.
  timer_.RunBy(Clock::now() + timeout_);
  while (!deadlines_.empty()) {
    const auto first =
        std::ranges::min_element(deadlines_, {}, [](const auto& entry) { return entry.second; });
    if (first->second > Clock::now()) return timer_.RunBy(first->second);
    Call& stalled = *deadlines_.extract(first).key();
    spdlog::warn("cancelling a stream from {}, which has stalled for --stall_timeout",
                 stalled.peer());
    stalled.TryCancel();  // Under the lock, so that the call cannot be done meanwhile.
  }
}

}  // namespace lossd::server
