#include "common/cuda_context.h"

#include <dlfcn.h>

#include <array>
#include <map>
#include <mutex>

#include "absl/strings/escaping.h"

namespace lossd {
namespace {

// As cuda.h has them. A device's address is passed as a pointer, which has its 64 bits.
constexpr int kCudaFileDescriptor = 1;
constexpr int kCudaDeviceOrdinal = 9;
constexpr int kCudaLeastGranularity = 0;
constexpr uint64_t kCudaNone = 0;

struct CudaAllocationProperties {
  int type = 1;  // Pinned.
  int handle_types = kCudaFileDescriptor;
  int location_type = 1;  // A device.
  int ordinal = 0;
  void* for_windows = nullptr;
  uint64_t flags = 0;
};

struct CudaAccess {
  int location_type = 1;
  int ordinal = 0;
  int flags = 3;  // To read and write.
};

template <class... Arguments>
bool CallIn(void* library, const char* name, Arguments... arguments) {
  void* const function = library == nullptr ? nullptr : dlsym(library, name);
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

// Null if there is none, or it has no GPU.
void* CudaDriver() {
  static void* const kDriver = [] {
    void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    return CallIn(library, "cuInit", 0U) ? library : nullptr;
  }();
  return kDriver;
}

}  // namespace

template <class... Arguments>
bool CudaContext::Call(const char* name, Arguments... arguments) const {
  if (!CallIn(CudaDriver(), "cuCtxPushCurrent_v2", context_)) return false;
  const bool succeeded = CallIn(CudaDriver(), name, arguments...);
  void* popped = nullptr;
  return CallIn(CudaDriver(), "cuCtxPopCurrent_v2", &popped) && succeeded;
}

const CudaContext* CudaContext::Of(int ordinal) {
  static std::mutex mutex;
  static auto* const kOpened = new std::map<int, CudaContext>;
  const std::lock_guard lock(mutex);
  if (const auto found = kOpened->find(ordinal); found != kOpened->end()) return &found->second;
  int device = 0;
  void* context = nullptr;
  std::array<char, 16> uuid = {};
  if (!CallIn(CudaDriver(), "cuDeviceGet", &device, ordinal) ||
      !CallIn(CudaDriver(), "cuDeviceGetUuid_v2", uuid.data(), device) ||
      !CallIn(CudaDriver(), "cuDevicePrimaryCtxRetain", &context, device))
    return nullptr;
  const CudaContext opened(ordinal, context, absl::BytesToHexString({uuid.data(), uuid.size()}));
  return &kOpened->emplace(ordinal, opened).first->second;
}

const CudaContext* CudaContext::Holding(const void* address) {
  int ordinal = 0;
  if (!CallIn(CudaDriver(), "cuPointerGetAttribute", &ordinal, kCudaDeviceOrdinal, address))
    return nullptr;
  return Of(ordinal);
}

std::optional<Mapping> CudaContext::Export(size_t size, Descriptor& file) const {
  const CudaAllocationProperties properties = {.ordinal = ordinal_};
  size_t unit = 0;
  if (!Call("cuMemGetAllocationGranularity", &unit, &properties, kCudaLeastGranularity) ||
      unit == 0)
    return std::nullopt;
  size = (size + unit - 1) / unit * unit;
  uint64_t handle = 0;
  if (!Call("cuMemCreate", &handle, size, &properties, kCudaNone)) return std::nullopt;
  int number = -1;
  if (Call("cuMemExportToShareableHandle", &number, handle, kCudaFileDescriptor, kCudaNone))
    file = Descriptor(number);
  const std::optional<Mapping> mapping = Map(handle, size);
  return file.is_open() ? mapping : std::nullopt;
}

std::optional<Mapping> CudaContext::Import(const Descriptor& file, size_t size) const {
  uint64_t handle = 0;
  if (!Call("cuMemImportFromShareableHandle", &handle, intptr_t{file.get()}, kCudaFileDescriptor))
    return std::nullopt;
  return Map(handle, size);
}

// It releases the handle, so that only mappings keep the memory.
std::optional<Mapping> CudaContext::Map(uint64_t handle, size_t size) const {
  std::byte* address = nullptr;
  const bool is_reserved =
      Call("cuMemAddressReserve", &address, size, kCudaNone, kCudaNone, kCudaNone);
  const bool is_mapped =
      is_reserved && Call("cuMemMap", address, size, kCudaNone, handle, kCudaNone);
  Call("cuMemRelease", handle);
  if (!is_reserved) return std::nullopt;
  Mapping mapping = {{address, size}, {address, [this, size, is_mapped](std::byte* reserved) {
                                         if (is_mapped) Call("cuMemUnmap", reserved, size);
                                         Call("cuMemAddressFree", reserved, size);
                                       }}};
  if (!is_mapped || !Grant(mapping.bytes, ordinal_)) return std::nullopt;
  return mapping;
}

bool CudaContext::Grant(std::span<std::byte> mapping, int ordinal) const {
  const CudaAccess access = {.ordinal = ordinal};
  return Call("cuMemSetAccess", mapping.data(), mapping.size(), &access, size_t{1});
}

std::shared_ptr<void> CudaContext::Allocate(size_t size) const {
  void* address = nullptr;
  if (!Call("cuMemAlloc_v2", &address, std::max<size_t>(size, 1))) return nullptr;
  return {address, [this](void* allocated) {
            WaitForEveryStream();
            Call("cuMemFree_v2", allocated);
          }};
}

bool CudaContext::Copy(void* to, const void* from, size_t size, Stream stream) const {
  return size == 0 || Call("cuMemcpyDtoDAsync_v2", to, from, size, stream);
}

bool CudaContext::Upload(void* to, std::span<const std::byte> from, Stream stream) const {
  return from.empty() ||
         (Call("cuMemcpyHtoDAsync_v2", to, from.data(), from.size(), stream) && Wait(stream));
}

bool CudaContext::Download(std::span<std::byte> to, const void* from, Stream stream) const {
  return to.empty() ||
         (Call("cuMemcpyDtoHAsync_v2", to.data(), from, to.size(), stream) && Wait(stream));
}

bool CudaContext::Wait(Stream stream) const { return Call("cuStreamSynchronize", stream); }

bool CudaContext::WaitForEveryStream() const { return Call("cuCtxSynchronize"); }

}  // namespace lossd
