#ifndef LOSSD_TESTS_SUPPORT_OPAQUE_DEVICE_H_
#define LOSSD_TESTS_SUPPORT_OPAQUE_DEVICE_H_

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "server/devices/cpu_device.h"

namespace lossd::server {

// A device that behaves as an accelerator does, and fails on request. The host crashes if it
// touches the memory, which starts poisoned; a write past a buffer aborts; and no kernel runs until
// Finish.
class OpaqueDevice final : public Device {
 public:
  OpaqueDevice(std::string name, const CpuOptions& options);

  std::string Description() const override { return "opaque"; }
  Status Health() const override {
    return healthy ? Status(Ok{}) : DeviceFailure(name(), "a test");
  }
  Status Upload(ByteSpan bytes, const Buffer& to, int64_t offset) override;
  Result<SharedBytes> Download(const BufferPtr& from, int64_t offset, int64_t size) override;
  int64_t ScratchBytes(const Kernel& kernel) const override { return cpu_->ScratchBytes(kernel); }
  void Submit(Work work) override;

  std::atomic<bool> healthy = true;
  std::atomic<bool> fail_kernels = false;
  std::atomic<bool> fail_uploads = false;
  std::atomic<bool> fail_allocations = false;
  std::atomic<int> waits = 0;                    // For kernels, or for a download.
  std::function<void()> before_kernels = [] {};  // Set it while the device is idle.

 private:
  class Pages;
  class LateStream;

  std::shared_ptr<void> AllocateBytes(int64_t bytes) override;

  const std::shared_ptr<Pages> pages_;
  const std::unique_ptr<Device> cpu_;
};

}  // namespace lossd::server

#endif  // LOSSD_TESTS_SUPPORT_OPAQUE_DEVICE_H_
