#include "server/devices/memory_budget.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace lossd::server {
namespace {

thread_local Claimant current_claimant;

template <class Key>
void Add(std::unordered_map<Key, int64_t>& totals, Key key, int64_t bytes) {
  totals[key] += bytes;
  if (totals[key] == 0) totals.erase(key);
}

}  // namespace

Claimant Claimant::New(const void* job) {
  static std::atomic<uint64_t> requests = 0;
  return {++requests, job};
}

ActingFor::ActingFor(const Claimant& claimant)
    : before_(std::exchange(current_claimant, claimant)) {}

ActingFor::~ActingFor() { current_claimant = before_; }

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  std::swap(budget_, other.budget_);
  std::swap(bytes_, other.bytes_);
  std::swap(resident_, other.resident_);
  std::swap(request_, other.request_);
  return *this;
}

Reservation::~Reservation() {
  if (budget_ == nullptr) return;
  const std::lock_guard lock(budget_->mutex_);
  budget_->Count(*this, -1);
}

Reservation Reservation::Split(int64_t bytes) {
  Reservation part;
  part.budget_ = budget_;
  part.bytes_ = bytes;
  part.resident_ = resident_;
  part.request_ = request_;
  bytes_ -= bytes;
  return part;
}

void Reservation::MarkResident(bool resident) {
  const std::lock_guard lock(budget_->mutex_);
  budget_->Count(*this, -1);
  resident_ = resident;
  request_ = 0;
  budget_->Count(*this, 1);
}

Result<Reservation> MemoryBudget::Reserve(int64_t bytes) {
  std::unique_lock lock(mutex_);
  if (bytes <= usage_.limit - usage_.used) return Take(bytes);
  const int64_t lacking = bytes + OwnBytes() - (usage_.limit - usage_.resident);
  if (lacking <= 0) return Refusal(bytes, /*can_wait=*/true);
  lock.unlock();
  const bool can_wait = relief_ && relief_(lacking, current_claimant.job);
  lock.lock();
  if (bytes <= usage_.limit - usage_.used) return Take(bytes);
  return Refusal(bytes, can_wait);
}

std::shared_ptr<void> MemoryBudget::Promise(int64_t bytes, const void* job) {
  const auto add = [self = shared_from_this(), job](int64_t more) {
    const std::lock_guard lock(self->mutex_);
    Add(self->promised_, job, more);
  };
  add(bytes);
  return {nullptr, [add, bytes](void*) { add(-bytes); }};
}

Status MemoryBudget::CheckPromises(int64_t bytes) const {
  const std::lock_guard lock(mutex_);
  int64_t promised = 0;
  for (const auto& [job, its] : promised_) promised += job == current_claimant.job ? 0 : its;
  const int64_t room = usage_.limit - usage_.resident;
  if (bytes > room || bytes <= room - promised) return Ok{};
  Violation refusal = Refusal(bytes, /*can_wait=*/false);
  absl::StrAppend(&refusal.message, " Other jobs' trainers need ", FormatBytes(promised),
                  " more for their gradients.");
  refusal.expected = absl::StrCat("at most ", std::max<int64_t>(0, room - promised), " bytes");
  return refusal;
}

Reservation MemoryBudget::Overdraw(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  return Take(bytes);
}

MemoryBudget::Usage MemoryBudget::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

Reservation MemoryBudget::Take(int64_t bytes) {
  Reservation reservation;
  reservation.budget_ = shared_from_this();
  reservation.bytes_ = bytes;
  reservation.request_ = current_claimant.request;
  Count(reservation, 1);
  return reservation;
}

void MemoryBudget::Count(const Reservation& reservation, int sign) {
  const int64_t bytes = sign * reservation.bytes_;
  usage_.used += bytes;
  if (reservation.resident_) usage_.resident += bytes;
  if (reservation.request_ != 0) Add(claimed_, reservation.request_, bytes);
}

int64_t MemoryBudget::OwnBytes() const {
  const auto own = claimed_.find(current_claimant.request);
  return own == claimed_.end() ? 0 : own->second;
}

Violation MemoryBudget::Refusal(int64_t bytes, bool can_wait) const {
  const int64_t needed = bytes + OwnBytes();
  const int64_t held = can_wait ? usage_.used - OwnBytes() : usage_.resident;
  return {.reason = can_wait ? reason::kOverloaded : reason::kOutOfMemory,
          .message = absl::StrCat("the request needs ", bytes >= kTooLarge ? "over " : "",
                                  FormatBytes(needed), " on ", device_, ", where ",
                                  can_wait ? "residents and other requests" : "residents", " hold ",
                                  FormatBytes(held), " of ", FormatBytes(usage_.limit), "."),
          .expected = absl::StrCat("at most ", usage_.limit - held, " bytes"),
          .actual = absl::StrCat(needed, " bytes"),
          .fix = can_wait ? "try again shortly, or raise the client's timeout."
                          : absl::StrCat("send less at once; or ", kFreeMemoryFix)};
}

}  // namespace lossd::server
