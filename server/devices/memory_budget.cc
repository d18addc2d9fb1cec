#include "server/devices/memory_budget.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace lossd::server {

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  std::swap(budget_, other.budget_);
  std::swap(bytes_, other.bytes_);
  std::swap(resident_, other.resident_);
  return *this;
}

Reservation::~Reservation() {
  if (budget_ != nullptr) budget_->Adjust(-bytes_, resident_ ? -bytes_ : 0);
}

Reservation Reservation::Split(int64_t bytes) {
  Reservation part;
  part.budget_ = budget_;
  part.bytes_ = bytes;
  part.resident_ = resident_;
  bytes_ -= bytes;
  return part;
}

void Reservation::MarkResident() {
  if (!std::exchange(resident_, true)) budget_->Adjust(0, bytes_);
}

Result<Reservation> MemoryBudget::Reserve(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes <= usage_.limit - usage_.used) {
    usage_.used += bytes;
    Reservation reservation;
    reservation.budget_ = shared_from_this();
    reservation.bytes_ = bytes;
    return reservation;
  }
  const bool can_wait = bytes <= usage_.limit - usage_.resident;
  const int64_t held = can_wait ? usage_.used : usage_.resident;
  return Violation{
      .reason = can_wait ? reason::kOverloaded : reason::kOutOfMemory,
      .message = absl::StrCat("the request needs ", bytes >= kTooLarge ? "over " : "",
                              FormatBytes(bytes), " on ", device_, ", where ",
                              can_wait ? "residents and other requests" : "residents", " hold ",
                              FormatBytes(held), " of ", FormatBytes(usage_.limit), "."),
      .expected = absl::StrCat("at most ", usage_.limit - held, " bytes"),
      .actual = absl::StrCat(bytes, " bytes"),
      .fix = can_wait
                 ? "try again shortly."
                 : "send less at once, delete residents, or raise the server's --memory_limit."};
}

MemoryBudget::Usage MemoryBudget::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

void MemoryBudget::Adjust(int64_t used, int64_t resident) {
  const std::lock_guard lock(mutex_);
  usage_.used += used;
  usage_.resident += resident;
}

}  // namespace lossd::server
