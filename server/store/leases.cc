#include "server/store/leases.h"

namespace lossd::server {

Leases::Leases(Clock::duration grace, std::function<void(const std::string&)> on_end)
    : grace_(grace), on_end_(std::move(on_end)), reaper_([this] { EndExpired(); }) {}

Leases::~Leases() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  reaper_.join();
}

void Leases::AddHolders(const std::string& lease, int count) {
  const std::lock_guard lock(mutex_);
  Lease& entry = leases_[lease];
  entry.holders += count;
  entry.expiry = Clock::now() + grace_;
  if (entry.holders == 0) changed_.notify_one();
}

void Leases::EndExpired() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    auto next = leases_.end();
    for (auto lease = leases_.begin(); lease != leases_.end(); ++lease) {
      if (lease->second.holders > 0) continue;
      if (next == leases_.end() || lease->second.expiry < next->second.expiry) next = lease;
    }
    if (next == leases_.end()) {
      changed_.wait(lock);
    } else if (const Clock::time_point expiry = next->second.expiry; expiry > Clock::now()) {
      changed_.wait_until(lock, expiry);
    } else {
      const std::string ended = leases_.extract(next).key();
      lock.unlock();
      on_end_(ended);
      lock.lock();
    }
  }
}

}  // namespace lossd::server
