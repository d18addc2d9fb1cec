#include "tests/gpusim/global_memory.h"

#include <algorithm>

#include "tests/gpusim/fault.h"

namespace gpusim {
namespace {

// Between allocations, so that an overrun of one does not land in the next.
constexpr uint64_t kGap = uint64_t{1} << 26;

bool Holds(const GlobalMemory::Allocation& allocation, uint64_t address, size_t size) {
  const uint64_t offset = address - allocation.address;
  return offset <= allocation.bytes.size() && size <= allocation.bytes.size() - offset;
}

}  // namespace

uint64_t GlobalMemory::Reserve(size_t size, uint64_t alignment) {
  const std::lock_guard lock(mutex_);
  const uint64_t address = (next_address_ + alignment - 1) / alignment * alignment;
  next_address_ = address + size + kGap;
  return address;
}

void GlobalMemory::Map(uint64_t address, size_t size, int device) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(size, kPoison);
  Map(std::make_shared<Allocation>(address, device, *bytes, bytes));
}

void GlobalMemory::Map(std::shared_ptr<Allocation> allocation) {
  const std::lock_guard lock(mutex_);
  const uint64_t address = allocation->address;
  allocations_[address] = std::move(allocation);
}

std::shared_ptr<GlobalMemory::Allocation> GlobalMemory::At(uint64_t address) const {
  const std::lock_guard lock(mutex_);
  auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  return Holds(*(--after)->second, address, 1) ? after->second : nullptr;
}

void GlobalMemory::Unmap(uint64_t address) {
  const std::lock_guard lock(mutex_);
  if (allocations_.erase(address) == 0) {
    throw Fault(cudaErrorIllegalAddress, "memory is freed before it is allocated");
  }
}

std::shared_ptr<GlobalMemory::Allocation> GlobalMemory::Find(uint64_t address, size_t size,
                                                             int device) const {
  const std::lock_guard lock(mutex_);
  auto after = allocations_.upper_bound(address);
  const auto found = after == allocations_.begin() ? nullptr : (--after)->second;
  if (found == nullptr || address - found->address > found->bytes.size() + kGap / 2) {
    throw Fault(cudaErrorIllegalAddress, "out of bounds: the address is in no live allocation");
  }
  if (!Holds(*found, address, size)) {
    throw Fault(cudaErrorIllegalAddress, "out of bounds: " + std::to_string(size) + " bytes at " +
                                             std::to_string(address - found->address) + " of " +
                                             std::to_string(found->bytes.size()));
  }
  if (found->device != device) {
    throw Fault(cudaErrorIllegalAddress,
                "wrong device: the memory is on device " + std::to_string(found->device));
  }
  if (found->needs_grant && (found->grants >> device & 1) == 0)
    throw Fault(cudaErrorIllegalAddress, "the mapping has not been made accessible");
  return found;
}

void GlobalView::Select(uint64_t address, size_t size) {
  auto found = std::find_if(used_.begin(), used_.end(), [&](const auto& allocation) {
    return Holds(*allocation, address, size);
  });
  if (found == used_.end()) found = used_.insert(found, memory_.Find(address, size, device_));
  begin_ = (*found)->address;
  end_ = begin_ + (*found)->bytes.size();
  bytes_ = (*found)->bytes.data();
}

void GlobalView::Count(std::span<uint64_t> addresses, int size) {
  constexpr uint64_t kSector = 32;
  std::sort(addresses.begin(), addresses.end());
  uint64_t previous = 0;
  for (const uint64_t address : addresses) {
    if (address != previous) traffic_->bytes += size;
    if (address / kSector != previous / kSector) traffic_->sector_bytes += kSector;
    previous = address;
  }
}

}  // namespace gpusim
