#ifndef LOSSD_SERVER_DEVICES_MEMORY_BUDGET_H_
#define LOSSD_SERVER_DEVICES_MEMORY_BUDGET_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "lossd/error.h"

namespace lossd::server {

class MemoryBudget;

// Ends the fix of an OUT_OF_MEMORY.
inline constexpr char kFreeMemoryFix[] =
    "delete residents (`lossctl top` shows who holds the memory), or raise the server's "
    "--memory_limit.";

// A request that reserves memory. It must not be told to wait for what it holds itself.
struct Claimant {
  // `job` only tells one job from another.
  static Claimant New(const void* job);

  uint64_t request = 0;  // 0 for none.
  const void* job = nullptr;
};

// While it lives, what this thread reserves is that request's.
class ActingFor {
 public:
  explicit ActingFor(const Claimant& claimant);
  ActingFor(const ActingFor&) = delete;
  ActingFor& operator=(const ActingFor&) = delete;
  ~ActingFor();

 private:
  const Claimant before_;
};

// A share of a budget, which returns to it on destruction.
class Reservation {
 public:
  Reservation() = default;
  Reservation(Reservation&& other) noexcept = default;
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation();

  int64_t bytes() const { return bytes_; }

  // Moves `bytes`, which must be there, to a reservation of their own.
  Reservation Split(int64_t bytes);

  // Says whether these bytes stay, or will come free by waiting. Thread-safe.
  void MarkResident(bool resident = true);

 private:
  friend class MemoryBudget;

  std::shared_ptr<MemoryBudget> budget_;
  int64_t bytes_ = 0;
  // The budget's lock guards these.
  bool resident_ = false;
  uint64_t request_ = 0;
};

// The bytes that one device may hold. Thread-safe. It must be owned by a shared_ptr.
class MemoryBudget : public std::enable_shared_from_this<MemoryBudget> {
 public:
  struct Usage {
    int64_t limit = 0;
    int64_t used = 0;
    int64_t resident = 0;  // Part of `used`.
  };

  // Whether that many resident bytes will come free for a request of `job`. It may free them.
  using Relief = std::function<bool(int64_t bytes, const void* job)>;

  MemoryBudget(std::string device, int64_t limit)
      : device_(std::move(device)), usage_{.limit = limit} {}

  // Never waits: fails with OVERLOADED if the bytes may come free, and with OUT_OF_MEMORY if they
  // cannot until a resident is deleted. It may call the relief, so hold no lock.
  Result<Reservation> Reserve(int64_t bytes);

  // While the result lives, those bytes are kept from other jobs' residents, though not from calls.
  std::shared_ptr<void> Promise(int64_t bytes, const void* job);
  // Fails if a resident of that size would fit, but for what other jobs have been promised.
  Status CheckPromises(int64_t bytes) const;

  // Even past the limit.
  Reservation Overdraw(int64_t bytes);

  // Only while nothing is being reserved.
  void SetRelief(Relief relief) { relief_ = std::move(relief); }

  Usage usage() const;

 private:
  friend class Reservation;

  // These need the lock.
  Reservation Take(int64_t bytes);
  void Count(const Reservation& reservation, int sign);
  int64_t OwnBytes() const;
  Violation Refusal(int64_t bytes, bool can_wait) const;

  const std::string device_;
  Relief relief_;
  mutable std::mutex mutex_;
  Usage usage_;
  std::unordered_map<uint64_t, int64_t> claimed_;      // By request.
  std::unordered_map<const void*, int64_t> promised_;  // By job.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_MEMORY_BUDGET_H_
