#ifndef LOSSD_SERVER_STORE_LEASES_H_
#define LOSSD_SERVER_STORE_LEASES_H_

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>

namespace lossd::server {

// A lease lasts while someone holds it, and for a grace period after. Thread-safe.
class Leases {
 public:
  using Clock = std::chrono::steady_clock;

  // `on_end` gets each lease that ends, on any thread, with no lock held.
  Leases(Clock::duration grace, std::function<void(const std::string&)> on_end);
  Leases(const Leases&) = delete;
  Leases& operator=(const Leases&) = delete;
  ~Leases();

  // Starts the lease if it is new. Match each Hold with one Drop.
  void Hold(const std::string& lease) { AddHolders(lease, 1); }
  void Drop(const std::string& lease) { AddHolders(lease, -1); }

  // Makes sure that the lease will end some day, even if nobody ever holds it.
  void Touch(const std::string& lease) { AddHolders(lease, 0); }

 private:
  struct Lease {
    int holders = 0;
    Clock::time_point expiry;  // Once there are no holders.
  };

  void AddHolders(const std::string& lease, int count);
  void EndExpired();

  const Clock::duration grace_;
  const std::function<void(const std::string&)> on_end_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, Lease> leases_;
  bool stopping_ = false;
  std::thread reaper_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STORE_LEASES_H_
