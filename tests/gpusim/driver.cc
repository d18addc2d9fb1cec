// The functions of CUDA's driver with which processes share a GPU's memory. A memfd stands behind
// each handle. The driver's codes have the numbers of the runtime's.

#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "tests/gpusim/machine.h"

namespace gpusim {
namespace {

constexpr size_t kGranularity = 2 << 20;

// What a handle points to.
struct Physical {
  int file;
  size_t size;
  Device* device;
  bool is_imported;
};

// It follows the bytes in the file.
struct Label {
  uint64_t mark = 0x6d6973757067;
  int64_t serial = 0;
};

std::atomic<bool> is_initialized = false;
thread_local std::vector<Device*> contexts;

template <class Body>
CUresult DriverCall(Body body) {
  return is_initialized ? static_cast<CUresult>(Call(body)) : CUDA_ERROR_NOT_INITIALIZED;
}

Device& ContextsDevice() {
  Require(!contexts.empty(), cudaErrorDeviceUninitialized, "the thread has no context");
  contexts.back()->CheckAlive();
  return *contexts.back();
}

CUstream_st& StreamOf(CUstream handle) {
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD)
    return CUstream_st::Of(handle);
  static std::mutex mutex;
  static auto* const kDefaults = new std::map<Device*, cudaStream_t>;
  Device& device = ContextsDevice();
  const std::lock_guard lock(mutex);
  cudaStream_t& stream = (*kDefaults)[&device];
  if (stream == nullptr) stream = device.NewStream();
  return *stream;
}

Device& DeviceOf(const CUmemAllocationProp& properties) {
  Require(properties.type == CU_MEM_ALLOCATION_TYPE_PINNED &&
              properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
              properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
              properties.win32HandleMetaData == nullptr &&
              properties.allocFlags.compressionType == 0 && properties.allocFlags.usage == 0,
          cudaErrorInvalidValue, "those properties are not simulated");
  return Machine::Get().device(properties.location.id);
}

Physical& PhysicalOf(CUmemGenericAllocationHandle handle) {
  return *reinterpret_cast<Physical*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

std::shared_ptr<GlobalMemory::Allocation> WholeMapping(CUdeviceptr address, size_t size) {
  auto mapping = Machine::Get().memory().At(address);
  Require(mapping != nullptr && mapping->needs_grant && mapping->address == address &&
              mapping->bytes.size() == size,
          cudaErrorInvalidValue, "that is not one whole mapping");
  return mapping;
}

// The host's memory need not be pinned.
CUresult QueueDriverCopy(CUstream handle, size_t size, bool uses_host,
                         std::function<void(GlobalView&)> copy) {
  return DriverCall([&] {
    CUstream_st& stream = StreamOf(handle);
    Require(stream.device == &ContextsDevice(), cudaErrorInvalidResourceHandle,
            "wrong device: the stream is not of the thread's context");
    if (size == 0) return;
    Machine::Get().AddTraffic(
        {.copies = 1, .host_bytes = uses_host ? static_cast<int64_t>(size) : 0});
    stream.Enqueue([copy = std::move(copy), ordinal = stream.device->ordinal] {
      GlobalView view(Machine::Get().memory(), ordinal);
      copy(view);
    });
  });
}

}  // namespace
}  // namespace gpusim

using gpusim::Device;
using gpusim::DriverCall;
using gpusim::GlobalView;
using gpusim::Machine;
using gpusim::Require;

// NOLINTBEGIN(google-runtime-int, readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned /*flags*/) {
  gpusim::is_initialized = Machine::Get().device_count() > 0;
  return gpusim::is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return DriverCall([&] { *device = Machine::Get().device(ordinal).ordinal; });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return DriverCall([&] {
    std::ranges::fill(uuid->bytes,
                      static_cast<char>(0xa0 + Machine::Get().device(device).Serial()));
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return DriverCall(
      [&] { *context = reinterpret_cast<CUcontext>(&Machine::Get().device(device)); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return DriverCall([&] { gpusim::contexts.push_back(reinterpret_cast<Device*>(context)); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return DriverCall([&] {
    Require(!gpusim::contexts.empty(), cudaErrorDeviceUninitialized, "the thread has no context");
    *context = reinterpret_cast<CUcontext>(gpusim::contexts.back());
    gpusim::contexts.pop_back();
  });
}

CUresult cuCtxSynchronize() {
  return DriverCall([&] {
    Device& device = gpusim::ContextsDevice();
    Machine::Get().AddTraffic({.waits = 1});
    for (cudaStream_t stream : device.Streams()) stream->queue.RunUntil(stream->queue.End());
    device.CheckAlive();
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return DriverCall([&] { *stream = gpusim::ContextsDevice().NewStream(); });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return DriverCall([&] {
    CUstream_st& stream = gpusim::StreamOf(handle);
    Machine::Get().AddTraffic({.waits = 1});
    stream.queue.RunUntil(stream.queue.End());
    stream.device->CheckAlive();
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return DriverCall([&] {
    const auto allocation = Machine::Get().memory().At(address);
    Require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && allocation != nullptr,
            cudaErrorInvalidValue, "");
    *static_cast<int*>(value) = allocation->device;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return DriverCall([&] {
    const Device& device = gpusim::ContextsDevice();
    Require(size > 0, cudaErrorInvalidValue, "an allocation has no bytes");
    *address = Machine::Get().memory().Reserve(size);
    Machine::Get().memory().Map(*address, size, device.ordinal);
  });
}

// It is not promised to wait for the work that uses the memory.
CUresult cuMemFree(CUdeviceptr address) {
  return DriverCall([&] { Machine::Get().memory().Unmap(address); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return gpusim::QueueDriverCopy(
      stream, size, true, [=](GlobalView& view) { std::memcpy(view.Bytes(to, size), from, size); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return gpusim::QueueDriverCopy(
      stream, size, true, [=](GlobalView& view) { std::memcpy(to, view.Bytes(from, size), size); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return gpusim::QueueDriverCopy(stream, size, false, [=](GlobalView& view) {
    std::memcpy(view.Bytes(to, size), view.Bytes(from, size), size);
  });
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return DriverCall([&] {
    gpusim::DeviceOf(*properties);
    *granularity = gpusim::kGranularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return DriverCall([&] {
    Device& device = gpusim::DeviceOf(*properties);
    Require(!device.Suffers("no_sharing"), cudaErrorNotSupported, "");
    Require(size > 0 && size % gpusim::kGranularity == 0 && flags == 0, cudaErrorInvalidValue,
            "the size is not a multiple of the granularity");
    const int file = memfd_create("gpusim", MFD_CLOEXEC);
    const std::vector poison(size, gpusim::kPoison);
    const gpusim::Label label = {.serial = device.Serial()};
    Require(write(file, poison.data(), size) == std::ssize(poison) &&
                write(file, &label, sizeof label) == sizeof label,
            cudaErrorMemoryAllocation, "the host has no room for it");
    Machine::Get().AddTraffic({.allocations = 1});
    *handle = reinterpret_cast<uintptr_t>(new gpusim::Physical{file, size, &device, false});
  });
}

CUresult cuMemExportToShareableHandle(void* file, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return DriverCall([&] {
    Require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0, cudaErrorInvalidValue,
            "only a file descriptor is simulated");
    *static_cast<int*>(file) = fcntl(gpusim::PhysicalOf(handle).file, F_DUPFD_CLOEXEC, 0);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  return DriverCall([&] {
    const auto file = static_cast<int>(reinterpret_cast<intptr_t>(shared));
    struct stat status = {};
    gpusim::Label label = {0};
    constexpr off_t kLabelBytes = sizeof label;
    Require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && fstat(file, &status) == 0 &&
                pread(file, &label, kLabelBytes, status.st_size - kLabelBytes) == kLabelBytes &&
                label.mark == gpusim::Label().mark,
            cudaErrorInvalidValue, "the file is not a GPU's memory");
    Device& device =
        Machine::Get().device(static_cast<int>(label.serial) - Machine::Get().device(0).Serial());
    *handle = reinterpret_cast<uintptr_t>(
        new gpusim::Physical{fcntl(file, F_DUPFD_CLOEXEC, 0),
                             static_cast<size_t>(status.st_size - kLabelBytes), &device, true});
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return DriverCall([&] {
    close(gpusim::PhysicalOf(handle).file);
    delete &gpusim::PhysicalOf(handle);
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  return DriverCall(
      [&] { *address = Machine::Get().memory().Reserve(size, gpusim::kGranularity); });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t /*size*/) {
  return DriverCall([&] {
    Require(Machine::Get().memory().At(address) == nullptr, cudaErrorInvalidValue,
            "the addresses are still mapped");
  });
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return DriverCall([&] {
    const auto& [file, whole, device, is_imported] = gpusim::PhysicalOf(handle);
    Require(size == whole && offset == 0 && flags == 0, cudaErrorInvalidValue,
            "a mapping must be of the whole allocation");
    int sharing = MAP_SHARED;
    if (is_imported && device->Suffers("one_way_imports")) sharing = MAP_PRIVATE;
    if (is_imported && device->Suffers("blank_imports")) sharing = MAP_PRIVATE | MAP_ANONYMOUS;
    void* const bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, sharing, file, 0);
    Require(bytes != MAP_FAILED, cudaErrorMemoryAllocation, "the host cannot map it");
    Machine::Get().memory().Map(std::make_shared<gpusim::GlobalMemory::Allocation>(
        address, device->ordinal, std::span(static_cast<std::byte*>(bytes), size),
        std::shared_ptr<void>(bytes, [size](void* mapped) { munmap(mapped, size); }), true));
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* grants,
                        size_t count) {
  return DriverCall([&] {
    const auto mapping = gpusim::WholeMapping(address, size);
    for (const auto& [location, flags] : std::span(grants, count)) {
      Require(location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                  flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
              cudaErrorInvalidValue, "that access is not simulated");
      Require(location.id == mapping->device || gpusim::AreJoined(location.id, mapping->device),
              cudaErrorInvalidDevice, "the devices are not peers");
      mapping->grants |= uint64_t{1} << location.id;
    }
  });
}

// It is not promised to wait for the work that uses the memory.
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return DriverCall([&] {
    gpusim::WholeMapping(address, size);
    Machine::Get().memory().Unmap(address);
  });
}

// NOLINTEND(google-runtime-int, readability-inconsistent-declaration-parameter-name)
