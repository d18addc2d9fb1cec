#ifndef LOSSD_SERVER_DEVICES_WORK_QUEUE_H_
#define LOSSD_SERVER_DEVICES_WORK_QUEUE_H_

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "server/devices/device.h"

namespace lossd::server {

// A device's own thread, which runs work in order. Destruction waits until there is none left.
class WorkQueue {
 public:
  explicit WorkQueue(Stream& stream);
  ~WorkQueue();

  // Thread-safe.
  void Submit(Device::Work work);
  bool TryRunHere(absl::FunctionRef<void(Stream&)> work);

 private:
  void Serve();

  Stream& stream_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Device::Work> waiting_;
  bool is_busy_ = false;
  bool is_closing_ = false;
  std::thread worker_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_WORK_QUEUE_H_
