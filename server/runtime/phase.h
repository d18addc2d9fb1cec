// The one way in which calls, steps and transfers get onto devices.

#ifndef LOSSD_SERVER_RUNTIME_PHASE_H_
#define LOSSD_SERVER_RUNTIME_PHASE_H_

#include <deque>
#include <map>

#include "server/devices/device.h"

namespace lossd::server {

// A task's turn on its device, or the cancellation that came first.
using DeviceTurn = Result<std::reference_wrapper<Stream>>;

enum class TaskState : uint8_t {
  kDone,
  kPaused,  // It has no kernel pending, and goes on after what else waits for its device.
};

// Tasks on any devices, and then a join. Those of one device run in the order in which they were
// added. No task may wait for another device: queues have no common order, so that could deadlock.
class Phase {
 public:
  // It is called until it is done, which it must be once it is given a cancellation. That comes on
  // the thread which cancels, so that it does not hold its memory in the queue.
  using Task = absl::AnyInvocable<TaskState(const DeviceTurn&)>;
  using Join = absl::AnyInvocable<void()>;

  void Add(Device& device, Task task) { tasks_[&device].push_back(std::move(task)); }

  // For a matter of microseconds, which then runs on the calling thread if its device is idle.
  void MarkBrief() { is_brief_ = true; }

  // `join` runs once every task is done and destroyed, on the thread that ends the last.
  void Run(const Cancellation& cancellation, Join join) &&;

 private:
  std::map<Device*, std::deque<Task>> tasks_;
  bool is_brief_ = false;
};

// A phase of one task, which never pauses.
void RunOnDevice(Device& device, const Cancellation& cancellation,
                 absl::AnyInvocable<void(const DeviceTurn&)> task);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RUNTIME_PHASE_H_
