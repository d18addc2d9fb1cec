// What the simulator offers beyond CUDA's runtime. Programs link to the real runtime, so they look
// these up by name, and get null on hardware.

#ifndef LOSSD_TESTS_GPUSIM_CONTROL_H_
#define LOSSD_TESTS_GPUSIM_CONTROL_H_

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <functional>

namespace gpusim {

struct Traffic {
  // Of kernels' loads and stores of global memory. A warp's threads that name the same address in
  // one instruction count once. There is no cache.
  int64_t bytes = 0;
  // The same, with each instruction rounded up to the 32-byte sectors that it touches.
  int64_t sector_bytes = 0;
  int64_t peer_bytes = 0;  // Copied straight from one GPU to another.
  // PTX instructions, each counted for all 32 threads of its warp, as a GPU issues it.
  int64_t instructions = 0;
  int64_t launches = 0;
  int64_t waits = 0;           // Of the host, for a stream or an event.
  int64_t spinning_waits = 0;  // Those in which CUDA would keep a core busy, however long they are.
  int64_t copies = 0;
  int64_t host_bytes = 0;  // Copied between a GPU and the host.
  int64_t allocations = 0;
};

// Gives the host's address of a device's bytes, after the checks that a kernel's access gets.
using DeviceBytes = std::function<std::byte*(const void* address, size_t size)>;

struct Control {
  // What all devices moved since the last call. The first call starts the counting.
  Traffic (*take_traffic)();
  // Names on standard error the kernels of the program that never ran, and counts them.
  int (*report_unused_kernels)();
  // Why the simulator would refuse this PTX; empty if it would not. Valid until the next call.
  const char* (*refusal_of)(const char* ptx);

  // For stand-ins of libraries. `work` runs as late as a kernel would, and its bytes do not count.
  // If it returns a text, that is a sticky error. The result is a cudaError_t.
  int (*launch_on_host)(void* stream, std::function<const char*(const DeviceBytes&)> work);
  // Whether the thread's device has that file in GPUSIM_FAULTS.
  bool (*suffers)(const char* fault);

  // Freed memory that a device's pool still holds.
  int64_t (*pooled_bytes)(int ordinal);
};

inline const Control* FindControl() {
  return static_cast<const Control*>(dlsym(RTLD_DEFAULT, "kGpusimControl"));
}

}  // namespace gpusim

#endif  // LOSSD_TESTS_GPUSIM_CONTROL_H_
