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
  timer_.RunBy(lease.expiry);
}

void Leases::ExpireFirst() {
  constexpr auto kKept = std::chrono::hours(24);
  std::unique_lock lock(mutex_);
  const auto first =
      std::ranges::min_element(leases_, {}, [](const auto& each) { return each.second.expiry; });
  if (first == leases_.end()) return;
  auto& [id, lease] = *first;
  timer_.RunBy(lease.expiry);  // If that has passed, the next lease's may have too.
  if (lease.expiry > Clock::now()) return;
  const bool lapses = std::exchange(lease.phase, Phase::kLapsed) != Phase::kLapsed;
  lease.expiry = Clock::now() + kKept;
  lock.unlock();
  const bool is_kept = lapses && listener_.on_lapse(id);
  if (!lapses) listener_.on_end(id);
  lock.lock();
  // Its client may have returned meanwhile.
  if (!is_kept && lease.phase == Phase::kLapsed) leases_.erase(first);
}

}  // namespace lossd::server
