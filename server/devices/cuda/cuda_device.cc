#include "server/devices/cuda_device.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "kernels/cuda/any_kernel.h"
#include "kernels/cuda/tensor_cores.h"
#include "server/devices/cuda/staging.h"
#include "server/devices/work_queue.h"

namespace lossd::server {
namespace {

// Only the device's own thread uses it.
class CudaStream final : public Stream {
 public:
  CudaStream(Gpu& gpu, int multiprocessors) : gpu_(gpu), multiprocessors_(multiprocessors) {}

  cudaError_t Start() {
    LOSSD_CUDA_TRY(gpu_.NewPinned(words_, kMostWords * sizeof(int64_t)));
    LOSSD_CUDA_TRY(gpu_.NewStream(stream_));
    return tensor_cores_.Start(stream_, gpu_.ordinal());
  }

  // Thread-safe.
  std::string DescribeProducts() const { return tensor_cores_.Description(); }

  void Launch(const Kernel& kernel, Scratch scratch) override {
    Queue("launching a kernel", [&] {
      return kernels::cuda::LaunchAny(
          kernel, {stream_, multiprocessors_, scratch.data(), std::ssize(scratch), &tensor_cores_});
    });
  }

  void ReadWord(const int64_t* from, int64_t& to) override {
    if (readers_.size() == kMostWords) launches_ = Finish();
    std::byte* const staged = words_ + readers_.size() * sizeof to;
    Queue("reading a check", [&] {
      return cudaMemcpyAsync(staged, from, sizeof to, cudaMemcpyDeviceToHost, stream_);
    });
    readers_.push_back(&to);
  }

  // Waits even after a failed launch, since those before it still use their buffers.
  Status Finish() override {
    Status launches = std::exchange(launches_, Ok{});
    const std::vector<int64_t*> readers = std::exchange(readers_, {});
    if (!std::exchange(busy_, false)) return launches;
    LOSSD_RETURN_IF_ERROR(
        gpu_.Try("running a kernel", [&] { return cudaStreamSynchronize(stream_); }));
    for (size_t i = 0; i < readers.size(); ++i)
      std::memcpy(readers[i], words_ + i * sizeof(int64_t), sizeof(int64_t));
    return launches;
  }

  int64_t ScratchBytes(const Kernel& kernel) const {
    return kernels::cuda::ScratchBytesOfAny(kernel, multiprocessors_);
  }

 private:
  static constexpr size_t kMostWords = 512;

  void Queue(const char* doing, absl::FunctionRef<cudaError_t()> calls) {
    if (!launches_.ok()) return;
    launches_ = gpu_.Try(doing, [&] {
      if (!std::exchange(busy_, true)) LOSSD_CUDA_TRY(gpu_.LeadTo(stream_));
      return calls();
    });
  }

  Gpu& gpu_;
  const int multiprocessors_;
  cudaStream_t stream_ = nullptr;
  kernels::cuda::TensorCores tensor_cores_;
  std::byte* words_ = nullptr;  // Pinned.
  std::vector<int64_t*> readers_;
  bool busy_ = false;
  Status launches_ = Ok{};
};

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
        stream_(*gpu_, properties.multiProcessorCount),
        queue_(stream_) {}

  Status Start() {
    return gpu_->Try("starting", [&] {
      LOSSD_CUDA_TRY(gpu_->Start(memory().usage().limit));
      LOSSD_CUDA_TRY(gpu_->NewStream(peer_copies_));
      LOSSD_CUDA_TRY(uploader_.Start());
      LOSSD_CUDA_TRY(downloader_.Start());
      return stream_.Start();
    });
  }

  std::string Description() const override {
    return absl::StrCat(description_, ", ", stream_.DescribeProducts());
  }
  Status Health() const override { return gpu_->Health(); }

  Status Upload(ByteSpan bytes, const Buffer& to, int64_t offset) override {
    return gpu_->Try("receiving a tensor",
                     [&] { return uploader_.Upload(bytes, to.address() + offset); });
  }

  Result<SharedBytes> Download(const BufferPtr& from, int64_t offset, int64_t size) override {
    const std::shared_ptr<std::byte[]> copy = std::make_unique_for_overwrite<std::byte[]>(size);
    const std::span bytes(copy.get(), size);
    LOSSD_RETURN_IF_ERROR(gpu_->Try(
        "sending a tensor", [&] { return downloader_.Download(from->address() + offset, bytes); }));
    return SharedBytes{bytes, copy};
  }

  // It has ended when this returns, so that a move can drop its source.
  Status Copy(const BufferRange& from, const Buffer& to, int64_t offset) override {
    if (from.size == 0) return Ok{};
    const auto* const source = dynamic_cast<const CudaDevice*>(from.buffer->device);
    if (source == this || (source != nullptr && source->gpu_->OpenTo(*gpu_))) {
      LOSSD_ASSIGN_OR_RETURN(const bool arrived, CopyAndCheck(*source->gpu_, from, to, offset));
      if (arrived) return Ok{};
    }
    LOSSD_RETURN_IF_ERROR(Device::Copy(from, to, offset));
    return gpu_->Try("receiving a tensor",
                     [&] { return cudaStreamSynchronize(gpu_->transfers()); });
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
              std::ignore =
                  gpu->Try("freeing", [&] { return cudaFreeAsync(allocated, gpu->transfers()); });
            }};
  }

  // On a stream of its own, so that a long copy holds up no upload.
  Status CopyFromPeer(Gpu& source, const BufferRange& from, std::byte* to) {
    constexpr char kDoing[] = "copying between GPUs";
    LOSSD_RETURN_IF_ERROR(Health());
    LOSSD_RETURN_IF_ERROR(source.Try(kDoing, [&] { return source.LeadTo(peer_copies_); }));
    return gpu_->Try(kDoing, [&] {
      LOSSD_CUDA_TRY(gpu_->LeadTo(peer_copies_));
      LOSSD_CUDA_TRY(cudaMemcpyAsync(to, from.buffer->address() + from.offset, from.size,
                                     cudaMemcpyDeviceToDevice, peer_copies_));
      return cudaStreamSynchronize(peer_copies_);
    });
  }

  // Some drivers and bus settings lose copies between peers, and report no error. So the ends are
  // compared, and are spoiled first, since a reused block may have the right ones already.
  Result<bool> CopyAndCheck(Gpu& source, const BufferRange& from, const Buffer& to,
                            int64_t offset) {
    std::vector<std::byte> own(std::min<int64_t>(from.size, 256));
    std::map<int64_t, SharedBytes> ends = {{0, {}}, {from.size - std::ssize(own), {}}};
    for (auto& [start, theirs] : ends) {
      LOSSD_ASSIGN_OR_RETURN(
          theirs, from.buffer->device->Download(from.buffer, from.offset + start, std::ssize(own)));
      std::ranges::transform(theirs.bytes, own.begin(), std::bit_not());
      LOSSD_RETURN_IF_ERROR(Upload(own, to, offset + start));
    }
    LOSSD_RETURN_IF_ERROR(CopyFromPeer(source, from, to.address() + offset));
    for (const auto& [start, theirs] : ends) {
      const std::byte* const copied = to.address() + offset + start;
      LOSSD_RETURN_IF_ERROR(
          gpu_->Try("checking a copy", [&] { return downloader_.Download(copied, own); }));
      if (!std::ranges::equal(own, theirs.bytes)) return false;
    }
    return true;
  }

  const std::string description_;
  const std::shared_ptr<Gpu> gpu_;
  cudaStream_t peer_copies_ = nullptr;
  Uploader uploader_;
  Downloader downloader_;
  CudaStream stream_;
  WorkQueue queue_;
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
