#ifndef LOSSD_SERVER_DEVICES_DEVICE_TIMES_H_
#define LOSSD_SERVER_DEVICES_DEVICE_TIMES_H_

#include <chrono>
#include <map>
#include <mutex>

#include "server/devices/device.h"

namespace lossd::server {

using Seconds = std::chrono::duration<double>;

// How long one job's calls and steps have waited for each device, and run there. Thread-safe.
class DeviceTimes {
 public:
  struct Total {
    Seconds queued{};
    Seconds computing{};
  };

  void Add(const Device& device, Seconds queued, Seconds computing) {
    const std::lock_guard lock(mutex_);
    Total& total = totals_[&device];
    total = {total.queued + queued, total.computing + computing};
  }

  std::map<const Device*, Total> totals() const {
    const std::lock_guard lock(mutex_);
    return totals_;
  }

  void Clear() {
    const std::lock_guard lock(mutex_);
    totals_.clear();
  }

 private:
  mutable std::mutex mutex_;
  std::map<const Device*, Total> totals_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_DEVICE_TIMES_H_
