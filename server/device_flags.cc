#include "server/device_flags.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>

#include "absl/flags/flag.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/devices/cpu_device.h"
#include "server/devices/cuda_device.h"
#include "server/devices/self_test.h"
#include "server/framework/options.h"
#include "server/machine.h"

ABSL_FLAG(
    std::string, devices, "",
    "The devices to serve, such as cuda:0,cpu:1. By default, every GPU. cpu:0 always exists.");
ABSL_FLAG(std::string, pools, "", "Named sets of devices, such as 'a=cuda:0;b=cuda:1,cpu:0'.");
ABSL_FLAG(int, cpu_threads, 0, "Threads of each CPU device. 0 shares the cores among them.");
ABSL_FLAG(std::string, cpu_isa, "auto", "auto, avx512, avx2, neon, or scalar for the reference.");
ABSL_FLAG(std::string, memory_limit, "",
          "Memory of each device, such as 8GiB. By default the CPUs share 80% of the machine's. "
          "A GPU gets at most 90% of what it has free.");

namespace lossd::server {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int64_t kLeastMemory = 1 << 20;

Result<int64_t> MemoryLimit(int64_t default_limit) {
  const std::string text = absl::GetFlag(FLAGS_memory_limit);
  if (text.empty()) return default_limit;
  const int64_t limit = ParseBytes(text).value_or(0);
  if (limit >= kLeastMemory) return limit;
  return BadOption("--memory_limit", Quote(text), "a size of at least 1MiB",
                   "write it like 256MiB or 8GiB.");
}

Result<std::unique_ptr<Device>> MakeCpu(const std::string& name, int cpus) {
  CpuOptions options = {.threads = absl::GetFlag(FLAGS_cpu_threads)};
  LOSSD_ASSIGN_OR_RETURN(options.memory_limit, MemoryLimit(UsableMemory() / 10 * 8 / cpus));
  LOSSD_ASSIGN_OR_RETURN(options.kernels, FindHostKernels(absl::GetFlag(FLAGS_cpu_isa)));
  if (options.threads < 0 || options.threads > kMaxThreads) {
    return BadOption("--cpu_threads", std::to_string(options.threads), "from 0 to 1024",
                     "leave it out to use every core.");
  }
  if (options.threads == 0) options.threads = std::max(1, UsableCores() / cpus);
  return MakeCpuDevice(name, options);
}

Result<std::unique_ptr<Device>> Tested(Result<std::unique_ptr<Device>> device) {
  if (device.ok()) LOSSD_RETURN_IF_ERROR(RunSelfTest(**device));
  return device;
}

Result<std::unique_ptr<Device>> MakeGpu(const std::string& name, int64_t memory_limit) {
  Result<std::unique_ptr<Device>> device = Tested(OpenGpu(name, memory_limit));
  if (device.ok() || device.error().reason() == reason::kUnknownDevice) return device;
  Error error = std::move(device).error();
  error.violations[0].fix = "stop what else holds " + name + ", or leave it out of --devices.";
  return error;
}

using Devices = std::map<std::string, std::unique_ptr<Device>>;

// Opens every GPU that works, and lists them as --devices would. One that does not is left out, so
// that a lasting fault does not stop each restart.
std::string Discover(int64_t memory_limit, Devices& found, std::vector<std::string>& left_out) {
  const GpuCount gpus = CountGpus();
  if (gpus.count == 0) spdlog::info("serving on the CPU alone: {}", gpus.why_none);
  std::string names;
  for (int ordinal = 0; ordinal < gpus.count; ++ordinal) {
    const std::string name = "cuda:" + std::to_string(ordinal);
    Result<std::unique_ptr<Device>> gpu = MakeGpu(name, memory_limit);
    if (gpu.ok()) {
      found[name] = *std::move(gpu);
      names += name + ",";
    } else {
      left_out.push_back(name);
      spdlog::warn("going on without {}: {}", name, gpu.error().violations[0].message);
    }
  }
  return names;
}

}  // namespace

Result<Pools> PoolsFromFlags(const std::vector<std::string>& known_gpus) {
  LOSSD_ASSIGN_OR_RETURN(const int64_t gpu_limit, MemoryLimit(kTooLarge));
  Devices found;
  std::string devices = absl::GetFlag(FLAGS_devices);
  std::vector<std::string> missing;
  if (devices.empty()) {
    devices = Discover(gpu_limit, found, missing);
    for (const std::string& name : known_gpus) {
      if (found.contains(name)) continue;
      spdlog::error(
          "{} is missing, which this --data_dir has had. To accept that, start once with "
          "--devices.",
          name);
      missing.push_back(name);
    }
  }
  const auto make = [&](const std::string& name, int cpus) -> Result<std::unique_ptr<Device>> {
    if (found.contains(name)) return std::move(found[name]);
    return name.starts_with("cpu:") ? Tested(MakeCpu(name, cpus)) : MakeGpu(name, gpu_limit);
  };
  LOSSD_ASSIGN_OR_RETURN(Pools pools, Pools::Make(devices, absl::GetFlag(FLAGS_pools), make));
  for (const std::string& name : missing) pools.AddMissing(name);
  return pools;
}

}  // namespace lossd::server
