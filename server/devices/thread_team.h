#ifndef LOSSD_SERVER_DEVICES_THREAD_TEAM_H_
#define LOSSD_SERVER_DEVICES_THREAD_TEAM_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace lossd::server {

// Restores rounding to nearest and subnormals on this thread. A thread inherits the mode of its
// maker, where another library may have set flush-to-zero.
void ResetFloatingPointMode();

// A leader, which is whoever calls Run, and helpers that sleep between calls.
class ThreadTeam {
 public:
  using Task = absl::FunctionRef<void(int64_t index, int thread)>;

  explicit ThreadTeam(int size);
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ~ThreadTeam();

  int size() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls `task` for each index below `count`, on at most `threads` of the team, and returns when
  // all have ended. `thread` is below both `threads` and `count`, and no two tasks have the same
  // one at once. One Run at a time.
  void Run(int64_t count, int threads, Task task);

 private:
  // The tasks that a thread takes before it helps the others. They are the same from one run to the
  // next, so their memory may still be in that core's caches.
  struct alignas(64) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  void Help(int thread);
  void TakeTasks(int thread);

  std::mutex mutex_;
  std::condition_variable run_opened_;
  std::condition_variable helpers_left_;
  const Task* task_ = nullptr;
  std::vector<Share> shares_;
  int sharers_ = 0;
  int64_t runs_ = 0;
  std::atomic<int64_t> open_run_ = 0;  // The number of the run that helpers may join, or 0.
  std::atomic<int> busy_helpers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_THREAD_TEAM_H_
