#include "server/devices/cuda_device.h"

#include <algorithm>
#include <condition_variable>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/cuda_context.h"
#include "common/macros.h"
#include "kernels/cuda/launch.h"
#include "server/devices/cuda/cuda_stream.h"
#include "server/devices/cuda/direct_copier.h"
#include "server/devices/cuda/staging.h"
#include "server/devices/work_queue.h"

namespace lossd::server {
namespace {

class CudaDevice final : public Device {
 public:
  CudaDevice(std::string name, std::shared_ptr<Gpu> gpu, const cudaDeviceProp& properties,
             int64_t budget)
      : Device(std::move(name), budget),
        description_(absl::StrCat(properties.name, ", compute capability ", properties.major, ".",
                                  properties.minor)),
        gpu_(std::move(gpu)),
        uploader_(*gpu_),
        downloader_(*gpu_),
        copier_(*gpu_),
        stream_(*gpu_, properties.multiProcessorCount),
        queue_(stream_) {}

  Status Start() {
    LOSSD_RETURN_IF_ERROR(gpu_->Try("starting", [&] {
      LOSSD_CUDA_TRY(gpu_->Start(memory().usage().limit));
      LOSSD_CUDA_TRY(copier_.Start());
      LOSSD_CUDA_TRY(uploader_.Start());
      LOSSD_CUDA_TRY(downloader_.Start());
      return stream_.Start();
    }));
    trimmer_ = std::jthread([this](const std::stop_token& stop) { TrimWhenIdle(stop); });
    return Ok{};
  }

  std::string Description() const override {
    return absl::StrCat(description_, ", ", stream_.Description());
  }
  Status Health() const override { return gpu_->Health(); }

  Status Upload(ByteSpan bytes, const Buffer& to, int64_t offset) override {
    return gpu_->Try("receiving a tensor",
                     [&] { return uploader_.Upload(bytes, to.address() + offset); });
  }

  Result<SharedBytes> Download(const BufferPtr& from, int64_t offset, int64_t size) override {
    if (!from->preloaded.empty())
      return SharedBytes{ByteSpan(from->preloaded).subspan(offset, size), from};
    const std::shared_ptr<std::byte[]> copy = std::make_unique_for_overwrite<std::byte[]>(size);
    const std::span bytes(copy.get(), size);
    LOSSD_RETURN_IF_ERROR(gpu_->Try(
        "sending a tensor", [&] { return downloader_.Download(from->address() + offset, bytes); }));
    return SharedBytes{bytes, copy};
  }

  // It has ended when this returns, so that a move can drop its source.
  Status Copy(const BufferRange& from, const Buffer& to, int64_t offset) override {
    if (from.size == 0) return Ok{};
    auto* const source = dynamic_cast<CudaDevice*>(from.buffer->device);
    const std::byte* const first = from.buffer->address() + from.offset;
    if (source == this) return copier_.CopyWithin(first, to.address() + offset, from.size);
    if (source != nullptr && source->gpu_->OpenTo(*gpu_)) {
      LOSSD_ASSIGN_OR_RETURN(
          const bool arrived,
          copier_.CopyFromPeer(source->copier_, first, to.address() + offset, from.size));
      if (arrived) return Ok{};
    }
    LOSSD_RETURN_IF_ERROR(Device::Copy(from, to, offset));
    return gpu_->Try("receiving a tensor", [&] { return Gpu::Wait(gpu_->transfers()); });
  }

  Status CopyFromImport(const BufferRange& from, const Buffer& to) override {
    if (from.buffer->device != this || from.size == 0) return Copy(from, to, 0);
    return gpu_->Try("receiving a tensor", [&] {
      return cudaMemcpyAsync(to.address(), from.buffer->address() + from.offset, from.size,
                             cudaMemcpyDeviceToDevice, gpu_->transfers());
    });
  }

  std::string Uuid() const override {
    const CudaContext* const context = CudaContext::Of(gpu_->ordinal());
    return context == nullptr ? "" : context->uuid();
  }

  std::shared_ptr<void> Import(const Descriptor& file, int64_t bytes) override {
    return gpu_->Import(file, bytes);
  }

  int64_t ScratchBytes(const Kernel& kernel) const override { return stream_.ScratchBytes(kernel); }
  void Submit(Work work) override { queue_.Submit(std::move(work)); }

 private:
  std::shared_ptr<void> AllocateBytes(int64_t bytes) override {
    void* address = nullptr;
    const size_t size = std::max<int64_t>(bytes, 1);  // CUDA gives null for none.
    if (!gpu_->Try("allocating", [&] { return gpu_->Allocate(address, size); }).ok())
      return nullptr;
    return {address, [gpu = gpu_](void* allocated) {
              // A failure here can only be the GPU's own, which its health now shows.
              std::ignore = gpu->Try("freeing", [&] { return gpu->Free(allocated); });
            }};
  }

  // Other programs on the GPU get what the pool has kept, once a whole period passes with no call.
  void TrimWhenIdle(const std::stop_token& stop) {
    constexpr auto kPeriod = std::chrono::seconds(1);
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    uint64_t seen = 0;
    uint64_t trimmed = 0;
    while (!never.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) {
      const uint64_t uses = gpu_->pool_uses();
      if (std::exchange(seen, uses) != uses || uses == trimmed || active_calls() > 0) continue;
      trimmed = uses;
      std::ignore = gpu_->Try("giving memory back", [&] { return gpu_->Trim(); });
    }
  }

  const std::string description_;
  const std::shared_ptr<Gpu> gpu_;
  Uploader uploader_;
  Downloader downloader_;
  DirectCopier copier_;
  CudaStream stream_;
  WorkQueue queue_;
  std::jthread trimmer_;
};

Violation Unusable(const std::string& name, const std::string& why, const std::string& fix) {
  return {.reason = reason::kUnknownDevice,
          .arguments = {"devices"},
          .message = absl::StrCat("cannot serve ", name, ": ", why, "."),
          .fix = fix};
}

Violation Absent(const std::string& name, const GpuCount& gpus) {
  if (gpus.count == 0) {
    return Unusable(name, gpus.why_none,
                    "leave it out of --devices; or install an NVIDIA driver for CUDA 13, and let "
                    "this process see the GPU.");
  }
  const std::string present =
      gpus.count == 1 ? "cuda:0" : absl::StrCat("cuda:0 to cuda:", gpus.count - 1);
  return Unusable(name, "this process sees only " + present,
                  "leave it out of --devices, or check CUDA_VISIBLE_DEVICES.");
}

}  // namespace

GpuCount CountGpus() {
  int count = 0;
  const cudaError_t code = cudaGetDeviceCount(&count);
  if (code == cudaSuccess && count > 0) return {count};
  if (code == cudaErrorInsufficientDriver) return {0, "there is no NVIDIA driver for CUDA 13"};
  if (code == cudaSuccess || code == cudaErrorNoDevice) return {0, "CUDA finds no GPU"};
  return {0, absl::StrCat("CUDA cannot start (", cudaGetErrorString(code), ")")};
}

Result<std::unique_ptr<Device>> OpenGpu(const std::string& name, int64_t memory_limit) {
  constexpr char kLeaveOut[] = "name the other devices in --devices.";
  const GpuCount gpus = CountGpus();
  const int64_t ordinal = std::stoll(name.substr(name.find(':') + 1));
  if (ordinal >= gpus.count) return Absent(name, gpus);

  auto gpu = std::make_shared<Gpu>(name, ordinal);
  cudaDeviceProp properties = {};
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  const Status opened = gpu->Try("opening it", [&] {
    LOSSD_CUDA_TRY(cudaGetDeviceProperties(&properties, gpu->ordinal()));
    return cudaMemGetInfo(&free_bytes, &total_bytes);
  });
  if (!opened.ok()) return opened.error();
  if (std::pair(properties.major, properties.minor) < std::pair(7, 5)) {
    return Unusable(name, absl::StrCat(properties.name, " is older than compute capability 7.5"),
                    kLeaveOut);
  }
  if (properties.memoryPoolsSupported == 0)
    return Unusable(name, "it has no stream-ordered memory", kLeaveOut);

  // The rest is for the kernels' code, and for what the pool rounds up.
  const int64_t budget = std::min(memory_limit, static_cast<int64_t>(free_bytes) / 10 * 9);
  auto device = std::make_unique<CudaDevice>(name, std::move(gpu), properties, budget);
  LOSSD_RETURN_IF_ERROR(device->Start());
  return std::unique_ptr<Device>(std::move(device));
}

}  // namespace lossd::server
