#ifndef LOSSD_SERVER_STORE_LEASES_H_
#define LOSSD_SERVER_STORE_LEASES_H_

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "server/runtime/timers.h"

namespace lossd::server {

// Which of a job's clients are there. Each holds a lease, which lasts for a grace period after it
// is dropped. Then it lapses, and what is worth keeping is kept for a day. Thread-safe.
class Leases {
 public:
  using Clock = std::chrono::steady_clock;

  enum class Phase : uint8_t {
    kLive,    // Held, or so new that its holder may be on the way.
    kAbsent,  // In its grace period.
    kLapsed,
  };

  struct Lease {
    std::string client;  // How its holder describes itself.
    Phase phase = Phase::kLive;
    int holders = 0;
    Clock::time_point expiry;  // Of the phase, once there are no holders.
  };

  // Both run as a Timer's callback, with no lock held.
  struct Listener {
    std::function<bool(const std::string&)> on_lapse;  // Returns whether anything is kept.
    std::function<void(const std::string&)> on_end;
  };

  Leases(Clock::duration grace, Listener listener)
      : grace_(grace), listener_(std::move(listener)) {}

  // Starts the lease if it is new, and revives it if it has lapsed. Match each with one Drop.
  void Hold(const std::string& id, const std::string& client = "");
  void Drop(const std::string& id);

  // Makes sure that the lease will end some day, even if nobody ever holds it.
  void Touch(const std::string& id);

  std::map<std::string, Lease> All() const;

 private:
  void StartGrace(Lease& lease);
  void ExpireFirst();

  const Clock::duration grace_;
  const Listener listener_;
  mutable std::mutex mutex_;
  std::map<std::string, Lease> leases_;
  Timer timer_{[this] { ExpireFirst(); }};
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STORE_LEASES_H_
