#include "server/store/leases.h"

#include <algorithm>
#include <utility>

namespace lossd::server {

void Leases::Hold(const std::string& id, const std::string& client) {
  const std::lock_guard lock(mutex_);
  Lease& lease = leases_[id];
  lease = {client, Phase::kLive, lease.holders + 1, Clock::time_point::max()};
}

void Leases::Drop(const std::string& id) {
  const std::lock_guard lock(mutex_);
  Lease& lease = leases_.at(id);
  if (--lease.holders > 0) return;
  lease.phase = Phase::kAbsent;
  StartGrace(lease);
}

void Leases::Touch(const std::string& id) {
  const std::lock_guard lock(mutex_);
  Lease& lease = leases_[id];
  if (lease.holders > 0) return;
  if (lease.phase == Phase::kLapsed) lease.phase = Phase::kAbsent;
  StartGrace(lease);
}

std::map<std::string, Leases::Lease> Leases::All() const {
  const std::lock_guard lock(mutex_);
  return leases_;
}

void Leases::StartGrace(Lease& lease) {
  lease.expiry = Clock::now() + grace_;
  has_changed_ = true;
  changed_.notify_one();
  if (!reaper_.joinable()) reaper_ = std::jthread(std::bind_front(&Leases::Expire, this));
}

void Leases::Expire(const std::stop_token& stop) {
  constexpr auto kKept = std::chrono::hours(24);
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    const auto next =
        std::ranges::min_element(leases_, {}, [](const auto& each) { return each.second.expiry; });
    const Clock::time_point now = Clock::now();
    const auto due = next == leases_.end() ? Clock::time_point::max() : next->second.expiry;
    if (due > now) {
      has_changed_ = false;
      changed_.wait_until(lock, stop, std::min(due, now + kKept), [this] { return has_changed_; });
      continue;
    }
    const std::string id = next->first;
    const bool lapses = std::exchange(next->second.phase, Phase::kLapsed) != Phase::kLapsed;
    next->second.expiry = now + kKept;
    lock.unlock();
    const bool is_kept = lapses && listener_.on_lapse(id);
    if (!lapses) listener_.on_end(id);
    lock.lock();
    // Its client may have returned meanwhile.
    if (!is_kept && next->second.phase == Phase::kLapsed) leases_.erase(next);
  }
}

}  // namespace lossd::server
