#include "tests/support/opaque_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

namespace lossd::server {
namespace {

constexpr std::byte kPoison{0x5a};
constexpr int64_t kGuardBytes = 4096;

Violation Injected() { return {.reason = reason::kDeviceFailed, .message = "an injected fault."}; }

}  // namespace

class OpaqueDevice::Pages {
 public:
  std::byte* Map(int64_t bytes) {
    auto* const address = static_cast<std::byte*>(mmap(
        nullptr, bytes + kGuardBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    std::fill_n(address, bytes + kGuardBytes, kPoison);
    mprotect(address, bytes + kGuardBytes, PROT_NONE);
    const std::lock_guard lock(mutex_);
    sizes_[address] = bytes;
    return address;
  }

  void Unmap(std::byte* address) {
    const std::lock_guard lock(mutex_);
    const int64_t bytes = sizes_.extract(address).mapped();
    mprotect(address, bytes + kGuardBytes, PROT_READ);
    if (std::count(address + bytes, address + bytes + kGuardBytes, kPoison) < kGuardBytes) {
      std::abort();
    }
    munmap(address, bytes + kGuardBytes);
  }

  template <class Action>
  void WhileOpen(Action action) {
    const std::lock_guard lock(mutex_);
    Protect(PROT_READ | PROT_WRITE);
    action();
    Protect(PROT_NONE);
  }

 private:
  void Protect(int access) {
    for (const auto& [address, bytes] : sizes_) mprotect(address, bytes + kGuardBytes, access);
  }

  std::mutex mutex_;
  std::map<std::byte*, int64_t> sizes_;
};

class OpaqueDevice::LateStream final : public Stream {
 public:
  LateStream(OpaqueDevice& device, Stream& cpu) : device_(device), cpu_(cpu) {}

  void Launch(const Kernel& kernel, Scratch scratch) override {
    pending_.emplace_back(kernel, scratch);
  }

  void ReadWord(const int64_t* from, int64_t& to) override { reads_.emplace_back(from, &to); }

  Status Finish() override {
    const auto kernels = std::exchange(pending_, {});
    const auto reads = std::exchange(reads_, {});
    if (kernels.empty() && reads.empty()) return Ok{};
    ++device_.waits;
    device_.before_kernels();
    if (device_.fail_kernels) return Injected();
    device_.pages_->WhileOpen([&] {
      for (const auto& [kernel, scratch] : kernels) cpu_.Launch(kernel, scratch);
      for (const auto& [from, to] : reads) *to = *from;
    });
    return Ok{};
  }

 private:
  OpaqueDevice& device_;
  Stream& cpu_;
  std::vector<std::pair<Kernel, Scratch>> pending_;
  std::vector<std::pair<const int64_t*, int64_t*>> reads_;
};

OpaqueDevice::OpaqueDevice(std::string name, const CpuOptions& options)
    : Device(std::move(name), options.memory_limit),
      pages_(std::make_shared<Pages>()),
      cpu_(MakeCpuDevice("inner", options)) {}

Status OpaqueDevice::Upload(ByteSpan bytes, const Buffer& to, int64_t offset) {
  if (fail_uploads) return Injected();
  pages_->WhileOpen([&] { std::copy(bytes.begin(), bytes.end(), to.address() + offset); });
  return Ok{};
}

Result<SharedBytes> OpaqueDevice::Download(const BufferPtr& from, int64_t offset, int64_t size) {
  ++waits;
  auto copy = std::make_shared<std::vector<std::byte>>(size);
  pages_->WhileOpen([&] { std::copy_n(from->address() + offset, size, copy->begin()); });
  return SharedBytes{*copy, copy};
}

void OpaqueDevice::Submit(Work work) {
  cpu_->Submit([this, work = std::move(work)](Stream& cpu) mutable {
    LateStream stream(*this, cpu);
    work(stream);
  });
}

std::shared_ptr<void> OpaqueDevice::AllocateBytes(int64_t bytes) {
  if (fail_allocations) return nullptr;
  return {pages_->Map(bytes), [pages = pages_](std::byte* address) { pages->Unmap(address); }};
}

}  // namespace lossd::server
