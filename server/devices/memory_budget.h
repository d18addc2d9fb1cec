#ifndef LOSSD_SERVER_DEVICES_MEMORY_BUDGET_H_
#define LOSSD_SERVER_DEVICES_MEMORY_BUDGET_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "lossd/error.h"

namespace lossd::server {

class MemoryBudget;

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

  // Says that these bytes will not come free by waiting.
  void MarkResident();

 private:
  friend class MemoryBudget;

  std::shared_ptr<MemoryBudget> budget_;
  int64_t bytes_ = 0;
  bool resident_ = false;
};

// The bytes that one device may hold. Thread-safe. It must be owned by a shared_ptr.
class MemoryBudget : public std::enable_shared_from_this<MemoryBudget> {
 public:
  struct Usage {
    int64_t limit = 0;
    int64_t used = 0;
    int64_t resident = 0;  // Part of `used`.
  };

  MemoryBudget(std::string device, int64_t limit)
      : device_(std::move(device)), usage_{.limit = limit} {}

  // Never blocks: fails with OVERLOADED if the bytes may come free, and with OUT_OF_MEMORY if they
  // cannot until a resident is deleted.
  Result<Reservation> Reserve(int64_t bytes);

  Usage usage() const;

 private:
  friend class Reservation;

  void Adjust(int64_t used, int64_t resident);

  const std::string device_;
  mutable std::mutex mutex_;
  Usage usage_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_MEMORY_BUDGET_H_
