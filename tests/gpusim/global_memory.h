#ifndef LOSSD_TESTS_GPUSIM_GLOBAL_MEMORY_H_
#define LOSSD_TESTS_GPUSIM_GLOBAL_MEMORY_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "tests/gpusim/control.h"

namespace gpusim {

// What memory holds before it is written: a huge number in every type.
inline constexpr std::byte kPoison{0x7b};

// The memory of every device. Its addresses cannot be mapped, so the host crashes if it uses one,
// and none is given out twice, so a use after free shows. Thread-safe.
class GlobalMemory {
 public:
  struct Allocation {
    uint64_t address;
    int device;
    std::span<std::byte> bytes;
    std::shared_ptr<void> owner;
    // For memory that the driver has mapped: a bit for each device that has been given access.
    bool needs_grant = false;
    std::atomic<uint64_t> grants = 0;
  };

  // An address, which has no memory until Map.
  uint64_t Reserve(size_t size, uint64_t alignment = 256);
  void Map(uint64_t address, size_t size, int device);
  void Map(std::shared_ptr<Allocation> allocation);
  void Unmap(uint64_t address);

  // Null if no allocation has that byte.
  std::shared_ptr<Allocation> At(uint64_t address) const;

  // Throws a Fault unless the bytes lie in one allocation of that device.
  std::shared_ptr<Allocation> Find(uint64_t address, size_t size, int device) const;

 private:
  mutable std::mutex mutex_;
  uint64_t next_address_ = uint64_t{0xd0} << 48;
  std::map<uint64_t, std::shared_ptr<Allocation>> allocations_;
};

// Global memory as one kernel or copy sees it. It remembers the allocations that it has used.
class GlobalView {
 public:
  // `traffic` may be null.
  GlobalView(const GlobalMemory& memory, int device, Traffic* traffic = nullptr)
      : memory_(memory), device_(device), traffic_(traffic) {}

  std::byte* Bytes(uint64_t address, size_t size) {
    if (address < begin_ || address > end_ || size > end_ - address) Select(address, size);
    return bytes_ + (address - begin_);
  }

  bool counts() const { return traffic_ != nullptr; }

  // One instruction's accesses of `size` bytes each. It reorders them.
  void Count(std::span<uint64_t> addresses, int size);

 private:
  void Select(uint64_t address, size_t size);

  const GlobalMemory& memory_;
  const int device_;
  Traffic* const traffic_;
  std::vector<std::shared_ptr<GlobalMemory::Allocation>> used_;
  uint64_t begin_ = 0;
  uint64_t end_ = 0;
  std::byte* bytes_ = nullptr;
};

}  // namespace gpusim

#endif  // LOSSD_TESTS_GPUSIM_GLOBAL_MEMORY_H_
