// The functions through which nvcc's code registers and launches kernels.

#include <fatbinary_section.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <thread>

#include "tests/gpusim/executor.h"
#include "tests/gpusim/machine.h"
#include "tests/gpusim/parser.h"

namespace gpusim {
namespace {

using Module = std::vector<Kernel>;

struct Registered {
  const Kernel* kernel;
  std::atomic<bool> ran = false;
};

// By the address of the host's stub. It is filled before main, and only read after.
std::map<const void*, Registered>& Kernels() {
  static auto* const kKernels = new std::map<const void*, Registered>;
  return *kKernels;
}

// Built with --no-compress, a fat binary holds its PTX as text.
std::string_view PtxOf(const __fatBinC_Wrapper_t& wrapper) {
  const auto header_size = static_cast<size_t>(wrapper.data[0] >> 48);
  const std::string_view whole(reinterpret_cast<const char*>(wrapper.data),
                               header_size + wrapper.data[1]);
  const size_t begin = whole.find("\n.version ");
  Require(begin != whole.npos, cudaErrorInvalidPtx, "a module has no PTX as plain text");
  Require(whole.find("\n.version ", begin + 1) == whole.npos, cudaErrorInvalidPtx,
          "a module has more than one PTX, and only one would be tested");
  return whole.substr(begin, whole.find('\0', begin) - begin);
}

void Run(const Launch& launch, const Device& device) {
  constexpr auto kLongestHold = std::chrono::seconds(60);
  const auto start = std::chrono::steady_clock::now();
  while (device.Suffers("hold") && std::chrono::steady_clock::now() - start < kLongestHold) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  device.InjectStickyError();
  Machine& machine = Machine::Get();
  Traffic traffic = {.launches = 1};
  GlobalView global(machine.memory(), device.ordinal,
                    machine.counts_traffic() ? &traffic : nullptr);
  traffic.instructions = Execute(launch, global) * kLanes;
  machine.AddTraffic(traffic);
  constexpr int64_t kMostOnADisplay = int64_t{1} << 30;
  Require(traffic.instructions <= kMostOnADisplay || !device.Suffers("display"),
          cudaErrorLaunchTimeout, "a kernel held up the display for too long");
}

int LaunchOnHost(void* handle, std::function<const char*(const DeviceBytes&)> work) {
  return Call([&] {
    CUstream_st& stream = CUstream_st::Of(static_cast<cudaStream_t>(handle));
    Require(stream.device == &Machine::Get().Current(), cudaErrorInvalidResourceHandle,
            "wrong device: the stream is not of the thread's current device");
    stream.Enqueue([work = std::move(work), device = stream.device] {
      device->InjectStickyError();
      GlobalView global(Machine::Get().memory(), device->ordinal);
      const char* const problem = work([&](const void* address, size_t size) {
        return global.Bytes(reinterpret_cast<uintptr_t>(address), size);
      });
      Require(problem == nullptr, cudaErrorLaunchFailure, problem);
      Machine::Get().AddTraffic({.launches = 1});
    });
  });
}

int ReportUnusedKernels() {
  int unused = 0;
  for (const auto& [stub, registered] : Kernels()) {
    if (registered.ran) continue;
    std::fprintf(stderr, "gpusim: %s never ran\n", registered.kernel->name.c_str());
    ++unused;
  }
  return unused;
}

const char* RefusalOf(const char* ptx) {
  thread_local std::string refusal;
  refusal.clear();
  try {
    ParsePtx(ptx);
  } catch (const Fault& fault) {
    refusal = fault.what();
  }
  return refusal.c_str();
}

}  // namespace
}  // namespace gpusim

using gpusim::Machine;
using gpusim::Require;

// NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)
extern "C" {

extern const gpusim::Control kGpusimControl = {
    .take_traffic = [] { return Machine::Get().TakeTraffic(); },
    .report_unused_kernels = gpusim::ReportUnusedKernels,
    .refusal_of = gpusim::RefusalOf,
    .launch_on_host = gpusim::LaunchOnHost,
    .suffers = [](const char* fault) { return Machine::Get().Current().Suffers(fault); },
    .pooled_bytes = [](int ordinal) { return Machine::Get().device(ordinal).pooled_bytes.load(); }};

// Every kernel is decoded here, launched or not, and one inexact instruction ends the program.
void** __cudaRegisterFatBinary(void* wrapper) {
  try {
    return reinterpret_cast<void**>(new gpusim::Module(
        gpusim::ParsePtx(gpusim::PtxOf(*static_cast<__fatBinC_Wrapper_t*>(wrapper)))));
  } catch (const gpusim::Fault& fault) {
    gpusim::Report(fault);
    std::_Exit(EXIT_FAILURE);
  }
}

void __cudaRegisterFunction(void** handle, const char* stub, char* /*device_function*/,
                            const char* name, int /*thread_limit*/, uint3* /*thread*/,
                            uint3* /*block*/, dim3* /*threads*/, dim3* /*blocks*/,
                            int* /*warp_size*/) {
  for (const gpusim::Kernel& kernel : *reinterpret_cast<gpusim::Module*>(handle)) {
    if (kernel.name == name) gpusim::Kernels()[stub].kernel = &kernel;
  }
}

void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}
void __cudaUnregisterFatBinary(void** /*handle*/) {}
char __cudaInitModule(void** /*handle*/) { return 1; }

// Every stub links to these three, but only <<<>>> calls them. It drops the launch's return code,
// so it is not simulated: there is no __cudaPushCallConfiguration to link to.
cudaError_t __cudaPopCallConfiguration() { return cudaErrorNotSupported; }
cudaError_t __cudaGetKernel() { return cudaErrorNotSupported; }
cudaError_t __cudaLaunchKernel() { return cudaErrorNotSupported; }

cudaError_t cudaLaunchKernel(const void* stub, dim3 blocks, dim3 threads, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return gpusim::Call([&] {
    const auto found = gpusim::Kernels().find(stub);
    Require(found != gpusim::Kernels().end(), cudaErrorInvalidDeviceFunction, "that is no kernel");
    const gpusim::Device& device = Machine::Get().Current();
    Require(CUstream_st::Of(stream).device == &device, cudaErrorInvalidResourceHandle,
            "wrong device: the stream is not of the thread's current device");
    // A real launch may have to load its code first.
    Require(!device.Suffers("launch_oom"), cudaErrorMemoryAllocation, "");
    const gpusim::Kernel& kernel = *found->second.kernel;
    gpusim::Launch launch = {&kernel, blocks, threads, shared_bytes,
                             std::vector<std::byte>(kernel.parameter_bytes)};
    gpusim::CheckLimits(launch);
    for (const auto& [offset, size] : kernel.parameters)
      std::memcpy(&launch.parameters[offset], *arguments++, size);
    found->second.ran = true;
    stream->Enqueue([launch = std::move(launch), &device] { gpusim::Run(launch, device); });
  });
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)
