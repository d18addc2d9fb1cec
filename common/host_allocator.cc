#include "common/host_allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace lossd {
namespace {

constexpr int64_t kSmallestBlock = 128 << 10;  // Below this, malloc reuses memory by itself.
constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kMostIdleBytes = 1 << 30;

int64_t RoundUp(int64_t bytes, int64_t step) { return (bytes + step - 1) / step * step; }

// Eight sizes to each doubling, so that batches of similar shapes share blocks.
int64_t BlockSize(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8);
  return RoundUp(bytes, bytes > kMostIdleBytes ? kHugePage : step);
}

void* Map(int64_t size) {
  const int64_t slack = size >= kHugePage ? kHugePage : 0;
  void* const mapped =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (slack == 0) return mapped;
  const auto before = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(mapped) % kHugePage);
  char* const aligned = static_cast<char*>(mapped) + before;
  if (before > 0) munmap(mapped, before);
  munmap(aligned + size, slack - before);
  madvise(aligned, size, MADV_HUGEPAGE);  // Only a hint.
  return aligned;
}

}  // namespace

HostAllocator::~HostAllocator() {
  for (const Block& block : idle_) munmap(block.address, block.size);
}

std::shared_ptr<void> HostAllocator::Allocate(int64_t bytes) {
  if (bytes < kSmallestBlock) {
    void* address = nullptr;
    if (posix_memalign(&address, kAlignment, std::max<int64_t>(bytes, 1)) != 0) return {};
    return {address, std::free};
  }
  const int64_t size = BlockSize(bytes);
  void* address = TakeIdle(size);
  if (address == nullptr) {
    Trim(kMostIdleBytes);
    address = Map(size);
  }
  return {address, [self = shared_from_this(), size](void* at) { self->Release({at, size}); }};
}

int64_t HostAllocator::idle_bytes() const {
  const std::lock_guard lock(mutex_);
  return idle_bytes_;
}

void* HostAllocator::TakeIdle(int64_t size) {
  const std::lock_guard lock(mutex_);
  live_bytes_ += size;
  const auto newest = std::find_if(idle_.rbegin(), idle_.rend(),
                                   [size](const Block& block) { return block.size == size; });
  if (newest == idle_.rend()) return nullptr;
  void* const address = newest->address;
  idle_.erase(std::next(newest).base());
  idle_bytes_ -= size;
  return address;
}

void HostAllocator::Release(Block block) {
  bool keep = block.address != nullptr && block.size <= limit_;
  if (keep && idle_bytes() + block.size > kMostIdleBytes)
    keep = madvise(block.address, block.size, MADV_FREE) == 0;
  if (!keep && block.address != nullptr) munmap(block.address, block.size);
  {
    const std::lock_guard lock(mutex_);
    live_bytes_ -= block.size;
    if (!keep) return;
    idle_.push_back(block);
    idle_bytes_ += block.size;
  }
  Trim(limit_);
}

void HostAllocator::Trim(int64_t most_idle_bytes) {
  std::unique_lock lock(mutex_);
  while (!idle_.empty() && idle_bytes_ > std::min(most_idle_bytes, limit_ - live_bytes_)) {
    const Block oldest = idle_.front();
    idle_.pop_front();
    idle_bytes_ -= oldest.size;
    lock.unlock();
    munmap(oldest.address, oldest.size);
    lock.lock();
  }
}

}  // namespace lossd
