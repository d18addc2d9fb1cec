#ifndef LOSSD_COMMON_HOST_ALLOCATOR_H_
#define LOSSD_COMMON_HOST_ALLOCATOR_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>

namespace lossd {

// Memory for a CPU device's tensors, and for a client's results. Faulting in a fresh gradient costs
// more than computing it, so large blocks use huge pages and are kept for the next call.
// Thread-safe. It must be owned by a shared_ptr.
class HostAllocator : public std::enable_shared_from_this<HostAllocator> {
 public:
  static constexpr int64_t kAlignment = 256;

  // Idle blocks are given up as needed to keep the total under `limit`. Past 1 GiB of them, the
  // system may take their pages, and they go as soon as a block of another size is needed.
  explicit HostAllocator(int64_t limit) : limit_(limit) {}
  HostAllocator(const HostAllocator&) = delete;
  HostAllocator& operator=(const HostAllocator&) = delete;
  ~HostAllocator();

  // Null if the system has no memory.
  std::shared_ptr<void> Allocate(int64_t bytes);

  int64_t idle_bytes() const;

 private:
  struct Block {
    void* address = nullptr;
    int64_t size = 0;
  };

  // Counts `size` as live, and returns an idle block of that size if there is one.
  void* TakeIdle(int64_t size);
  void Release(Block block);
  void Trim(int64_t most_idle_bytes);

  const int64_t limit_;
  mutable std::mutex mutex_;
  std::deque<Block> idle_;  // Oldest first.
  int64_t idle_bytes_ = 0;
  int64_t live_bytes_ = 0;
};

}  // namespace lossd

#endif  // LOSSD_COMMON_HOST_ALLOCATOR_H_
