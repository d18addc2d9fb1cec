#ifndef LOSSD_SERVER_DEVICES_CPU_DEVICE_H_
#define LOSSD_SERVER_DEVICES_CPU_DEVICE_H_

#include <memory>
#include <string>
#include <string_view>

#include "kernels/host_kernels.h"
#include "server/devices/device.h"

namespace lossd::server {

struct CpuOptions {
  int threads = 1;
  int64_t memory_limit = int64_t{1} << 30;
  const kernels::HostKernels* kernels = kernels::SupportedKernels()[0];
};

// A set of threads with a queue and a memory budget of its own.
std::unique_ptr<Device> MakeCpuDevice(std::string name, const CpuOptions& options);

// The kernels for "auto", "scalar" or an instruction set that this processor has.
Result<const kernels::HostKernels*> FindHostKernels(std::string_view isa);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_CPU_DEVICE_H_
