#include "server/devices/cpu_device.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/devices/cpu_stream.h"
#include "server/devices/host_allocator.h"

namespace lossd::server {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(std::string name, const CpuOptions& options)
      : Device(std::move(name), options.memory_limit),
        options_(options),
        allocator_(std::make_shared<HostAllocator>(options.memory_limit)),
        stream_(*options.kernels, options.threads),
        worker_([this] { Work(); }) {}

  ~CpuDevice() override {
    Submit(nullptr);
    worker_.join();
  }

  std::string Description() const override {
    return absl::StrCat(options_.kernels->name, ", ", options_.threads,
                        options_.threads == 1 ? " thread" : " threads");
  }

  bool IsHealthy() const override { return true; }

  Status Upload(ByteSpan bytes, const Buffer& to, int64_t offset) override {
    std::copy(bytes.begin(), bytes.end(), to.address() + offset);
    return Ok{};
  }

  Result<SharedBytes> Download(const BufferPtr& from, int64_t offset, int64_t size) override {
    return SharedBytes{{from->address() + offset, static_cast<size_t>(size)}, from};
  }

  int64_t ScratchBytes(const Kernel& kernel) const override { return stream_.ScratchBytes(kernel); }

  void Submit(Job job) override {
    {
      const std::lock_guard lock(mutex_);
      jobs_.push_back(std::move(job));
    }
    job_added_.notify_one();
  }

 private:
  std::shared_ptr<void> AllocateBytes(int64_t bytes) override {
    return allocator_->Allocate(bytes);
  }

  Job NextJob() {
    std::unique_lock lock(mutex_);
    job_added_.wait(lock, [this] { return !jobs_.empty(); });
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  // Until the empty job.
  void Work() {
    ResetFloatingPointMode();
    while (Job job = NextJob()) job(stream_);
  }

  const CpuOptions options_;
  const std::shared_ptr<HostAllocator> allocator_;
  CpuStream stream_;
  std::mutex mutex_;
  std::condition_variable job_added_;
  std::deque<Job> jobs_;
  std::thread worker_;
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
