#include "server/runtime/timers.h"

#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

namespace lossd::server {

// The queue shares it, so that a callback may destroy its own timer.
struct Timer::Entry {
  absl::AnyInvocable<void()> callback;
  Clock::time_point due = Clock::time_point::max();
  bool is_cancelled = false;
};

class Timer::Queue {
 public:
  using EntryPtr = std::shared_ptr<Entry>;

  // Never destroyed, so that no timer can outlive it.
  static Queue& Get() {
    static auto* const kQueue = new Queue;
    return *kQueue;
  }

  void RunBy(const EntryPtr& entry, Clock::time_point time) {
    const std::lock_guard lock(mutex_);
    if (entry->is_cancelled || entry->due <= time) return;
    waiting_.erase({entry->due, entry});
    entry->due = time;
    waiting_.emplace(time, entry);
    if (waiting_.begin()->second == entry) first_changed_.notify_one();
  }

  void Cancel(const EntryPtr& entry) {
    std::unique_lock lock(mutex_);
    entry->is_cancelled = true;
    waiting_.erase({entry->due, entry});
    if (std::this_thread::get_id() != thread_.get_id())
      returned_.wait(lock, [&] { return running_ != entry.get(); });
  }

 private:
  void Serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      first_changed_.wait(lock, [this] { return !waiting_.empty(); });
      if (const Clock::time_point due = waiting_.begin()->first; due > Clock::now()) {
        first_changed_.wait_until(lock, due);
        continue;
      }
      EntryPtr entry = std::move(waiting_.extract(waiting_.begin()).value().second);
      entry->due = Clock::time_point::max();
      running_ = entry.get();
      lock.unlock();
      entry->callback();
      entry.reset();  // Without the lock, since the callback may own timers.
      lock.lock();
      running_ = nullptr;
      returned_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable first_changed_;
  std::condition_variable returned_;
  std::set<std::pair<Clock::time_point, EntryPtr>> waiting_;
  const Entry* running_ = nullptr;
  std::thread thread_{[this] { Serve(); }};
};

Timer::Timer(absl::AnyInvocable<void()> callback)
    : entry_(std::make_shared<Entry>(std::move(callback))) {}

Timer::~Timer() { Queue::Get().Cancel(entry_); }

void Timer::RunBy(Clock::time_point time) { Queue::Get().RunBy(entry_, time); }

}  // namespace lossd::server
