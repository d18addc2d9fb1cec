#ifndef LOSSD_SERVER_DEVICES_CANCELLATION_H_
#define LOSSD_SERVER_DEVICES_CANCELLATION_H_

#include <functional>

#include "lossd/error.h"

namespace lossd::server {

// Says whether the client has stopped waiting. It is asked on any thread, until the request is
// done. Empty for a request that is always wanted.
struct Cancellation {
  static constexpr char kReason[] = "CANCELLED";

  Status Check() const {
    if (!is_cancelled || !is_cancelled()) return Ok{};
    return Violation{.reason = kReason, .message = "the client stopped waiting."};
  }

  std::function<bool()> is_cancelled;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_CANCELLATION_H_
