#include "server/devices/work_queue.h"

#include "server/devices/thread_team.h"

namespace lossd::server {

WorkQueue::WorkQueue(Stream& stream) : stream_(stream), worker_([this] { Serve(); }) {}

WorkQueue::~WorkQueue() {
  {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_one();
  worker_.join();
}

void WorkQueue::Submit(Device::Work work) {
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(work));
  }
  changed_.notify_one();
}

bool WorkQueue::TryRunHere(absl::FunctionRef<void(Stream&)> work) {
  std::unique_lock lock(mutex_);
  if (is_busy_ || !waiting_.empty()) return false;
  is_busy_ = true;
  lock.unlock();
  ResetFloatingPointMode();
  work(stream_);
  lock.lock();
  is_busy_ = false;
  if (is_closing_ || !waiting_.empty()) changed_.notify_one();
  return true;
}

void WorkQueue::Serve() {
  ResetFloatingPointMode();
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return !is_busy_ && (is_closing_ || !waiting_.empty()); });
    if (waiting_.empty()) return;
    Device::Work work = std::move(waiting_.front());
    waiting_.pop_front();
    is_busy_ = true;
    lock.unlock();
    std::exchange(work, nullptr)(stream_);
    lock.lock();
    is_busy_ = false;
  }
}

}  // namespace lossd::server
