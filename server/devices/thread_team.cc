#include "server/devices/thread_team.h"

#include <algorithm>
#include <cfenv>
#include <chrono>

namespace lossd::server {

namespace {

// Waking a thread takes about as long as a small kernel, so a wait starts by watching. It yields
// meanwhile, since RPC threads share the cores.
template <class Condition>
void Await(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Condition holds) {
  constexpr auto kWatchTime = std::chrono::microseconds(100);
  lock.unlock();
  const auto end = std::chrono::steady_clock::now() + kWatchTime;
  while (!holds() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
  lock.lock();
  changed.wait(lock, holds);
}

}  // namespace

void ResetFloatingPointMode() { std::fesetenv(FE_DFL_ENV); }

ThreadTeam::ThreadTeam(int size) : shares_(size) {
  for (int i = 1; i < size; ++i) helpers_.emplace_back([this, i] { Help(i); });
}

ThreadTeam::~ThreadTeam() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  run_opened_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadTeam::Run(int64_t count, int threads, Task task) {
  const auto sharers = static_cast<int>(std::min<int64_t>({count, threads, size()}));
  if (sharers <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  std::unique_lock lock(mutex_);
  task_ = &task;
  sharers_ = sharers;
  for (int thread = 0; thread < sharers; ++thread) {
    shares_[thread].next = count * thread / sharers;
    shares_[thread].end = count * (thread + 1) / sharers;
  }
  open_run_ = ++runs_;
  lock.unlock();
  run_opened_.notify_all();
  TakeTasks(0);
  lock.lock();
  open_run_ = 0;  // A helper that has not woken yet need not be waited for.
  Await(helpers_left_, lock, [this] { return busy_helpers_ == 0; });
}

void ThreadTeam::Help(int thread) {
  ResetFloatingPointMode();
  std::unique_lock lock(mutex_);
  int64_t last_run = 0;
  while (true) {
    Await(run_opened_, lock, [&] { return stopping_ || open_run_ > last_run; });
    if (stopping_) return;
    last_run = open_run_;
    if (thread >= sharers_) continue;
    ++busy_helpers_;
    lock.unlock();
    TakeTasks(thread);
    lock.lock();
    if (--busy_helpers_ == 0) helpers_left_.notify_one();
  }
}

void ThreadTeam::TakeTasks(int thread) {
  for (int i = 0; i < sharers_; ++i) {
    Share& share = shares_[(thread + i) % sharers_];
    for (int64_t index = share.next++; index < share.end; index = share.next++)
      (*task_)(index, thread);
  }
}

}  // namespace lossd::server
