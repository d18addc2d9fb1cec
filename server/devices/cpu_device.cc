#include "server/devices/cpu_device.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/host_allocator.h"
#include "common/text.h"
#include "server/devices/cpu_stream.h"
#include "server/devices/work_queue.h"

namespace lossd::server {
namespace {

static_assert(HostAllocator::kAlignment % kDeviceAlignment == 0);

class CpuDevice final : public Device {
 public:
  CpuDevice(std::string name, const CpuOptions& options)
      : Device(std::move(name), options.memory_limit),
        options_(options),
        allocator_(std::make_shared<HostAllocator>(options.memory_limit)),
        stream_(*options.kernels, options.threads),
        queue_(stream_) {}

  std::string Description() const override {
    return absl::StrCat(options_.kernels->name, ", ", options_.threads,
                        options_.threads == 1 ? " thread" : " threads");
  }

  Status Health() const override { return Ok{}; }
  bool UsesHostMemory() const override { return true; }

  Status Upload(ByteSpan bytes, const Buffer& to, int64_t offset) override {
    std::copy(bytes.begin(), bytes.end(), to.address() + offset);
    return Ok{};
  }

  Result<SharedBytes> Download(const BufferPtr& from, int64_t offset, int64_t size) override {
    return SharedBytes{{from->address() + offset, static_cast<size_t>(size)}, from};
  }

  int64_t ScratchBytes(const Kernel& kernel) const override { return stream_.ScratchBytes(kernel); }

  void Submit(Work work) override { queue_.Submit(std::move(work)); }
  bool TryRunHere(absl::FunctionRef<void(Stream&)> work) override {
    return queue_.TryRunHere(work);
  }

 private:
  std::shared_ptr<void> AllocateBytes(int64_t bytes) override {
    return allocator_->Allocate(bytes);
  }

  const CpuOptions options_;
  const std::shared_ptr<HostAllocator> allocator_;
  CpuStream stream_;
  WorkQueue queue_;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(std::string name, const CpuOptions& options) {
  return std::make_unique<CpuDevice>(std::move(name), options);
}

Result<const kernels::HostKernels*> FindHostKernels(std::string_view isa) {
  std::vector<std::string> names = {"auto"};
  for (const auto* const* form = kernels::SupportedKernels(); *form != nullptr; ++form) {
    if (isa == "auto" || isa == (*form)->name) return *form;
    names.emplace_back((*form)->name);
  }
  return Violation{.reason = reason::kInvalidOption,
                   .arguments = {"cpu_isa"},
                   .message = "--cpu_isa is " + Quote(isa) + ", which this processor cannot run.",
                   .fix = "use " + JoinQuoted(names, "or") + "."};
}

}  // namespace lossd::server
