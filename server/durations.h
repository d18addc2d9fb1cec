#ifndef LOSSD_SERVER_DURATIONS_H_
#define LOSSD_SERVER_DURATIONS_H_

#include <chrono>

#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "server/framework/options.h"

namespace lossd::server {

enum class Zero : uint8_t { kAllowed, kRefused };

// A flag's value, which may be at most a day.
inline Result<std::chrono::milliseconds> DurationOf(const absl::Flag<absl::Duration>& flag,
                                                    Zero zero) {
  const absl::Duration value = absl::Ceil(absl::GetFlag(flag), absl::Milliseconds(1));
  const bool may_be_zero = zero == Zero::kAllowed;
  if (value >= absl::Milliseconds(may_be_zero ? 0 : 1) && value <= absl::Hours(24))
    return absl::ToChronoMilliseconds(value);
  return BadOption(
      absl::StrCat("--", absl::GetFlagReflectionHandle(flag).Name()), absl::FormatDuration(value),
      may_be_zero ? "from 0 to 24h" : "above 0 and at most 24h", "write it like 30s or 5m.");
}

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DURATIONS_H_
