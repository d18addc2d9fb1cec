#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <csignal>
#include <iostream>

#include "absl/flags/flag.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "common/flags.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/devices/cpu_device.h"
#include "server/devices/self_test.h"
#include "server/machine.h"
#include "server/ops/options.h"
#include "server/rpc/server.h"

ABSL_FLAG(std::string, listen, "127.0.0.1:50051",
          "HOST:PORT, where port 0 picks one, or unix:PATH.");
ABSL_FLAG(std::string, devices, "",
          "The devices to serve, such as cpu:0,cpu:1. cpu:0 always exists.");
ABSL_FLAG(std::string, pools, "", "Named sets of devices, such as 'a=cpu:0;b=cpu:1,cpu:2'.");
ABSL_FLAG(int, cpu_threads, 0, "Threads of each CPU device. 0 shares the cores among the devices.");
ABSL_FLAG(std::string, cpu_isa, "auto", "auto, avx512, avx2, neon, or scalar for the reference.");
ABSL_FLAG(std::string, memory_limit, "",
          "Memory of each device, such as 8GiB. By default they share 80% of the machine's.");
ABSL_FLAG(absl::Duration, lease_grace, absl::Seconds(10),
          "How long unnamed tensors outlive their client's connection.");

namespace lossd::server {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int64_t kLeastMemory = 1 << 20;

Result<CpuOptions> CpuOptionsFromFlags(int device_count) {
  CpuOptions options = {.threads = absl::GetFlag(FLAGS_cpu_threads),
                        .memory_limit = UsableMemory() / 10 * 8 / device_count};
  LOSSD_ASSIGN_OR_RETURN(options.kernels, FindHostKernels(absl::GetFlag(FLAGS_cpu_isa)));
  if (options.threads < 0 || options.threads > kMaxThreads) {
    return BadOption("--cpu_threads", std::to_string(options.threads), "from 0 to 1024",
                     "leave it out to use every core.");
  }
  if (options.threads == 0) options.threads = std::max(1, UsableCores() / device_count);
  if (const std::string limit = absl::GetFlag(FLAGS_memory_limit); !limit.empty()) {
    options.memory_limit = ParseBytes(limit).value_or(0);
    if (options.memory_limit < kLeastMemory) {
      return BadOption("--memory_limit", Quote(limit), "a size of at least 1MiB",
                       "write it like 256MiB or 8GiB.");
    }
  }
  return options;
}

Result<std::unique_ptr<Device>> MakeDevice(const std::string& name, int device_count) {
  if (!name.starts_with("cpu:")) {
    return Violation{.reason = reason::kUnknownDevice,
                     .message = "--devices names " + name + ", but this build has no CUDA backend.",
                     .fix = "use CPU devices, such as --devices=cpu:0,cpu:1."};
  }
  LOSSD_ASSIGN_OR_RETURN(const CpuOptions options, CpuOptionsFromFlags(device_count));
  std::unique_ptr<Device> device = MakeCpuDevice(name, options);
  LOSSD_RETURN_IF_ERROR(RunSelfTest(*device));
  return device;
}

void LogLayout(const Pools& pools) {
  spdlog::info("lossd {}, numerics version {}", LOSSD_VERSION, kernels::kNumericsVersion);
  for (const Device* device : pools.all().devices) {
    spdlog::info("device {}: {}, {}", device->name(), device->Description(),
                 FormatBytes(device->memory().usage().limit));
  }
  for (const Pool& pool : pools.pools()) {
    spdlog::info("pool {}: {}", pool.name, absl::StrJoin(NamesOf(pool.devices), ", "));
  }
}

// Until SIGINT or SIGTERM.
Status Serve() {
  // Blocked before any thread starts, so that only sigwait takes them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);

  const absl::Duration grace = absl::GetFlag(FLAGS_lease_grace);
  if (grace <= absl::ZeroDuration() || grace > absl::Hours(24)) {
    return BadOption("--lease_grace", absl::FormatDuration(grace), "above 0 and at most 24h",
                     "write it like 30s or 5m.");
  }
  LOSSD_ASSIGN_OR_RETURN(const Pools pools, Pools::Make(absl::GetFlag(FLAGS_devices),
                                                        absl::GetFlag(FLAGS_pools), MakeDevice));
  LogLayout(pools);
  Store store(absl::ToChronoMilliseconds(grace));
  LOSSD_ASSIGN_OR_RETURN(const auto server,
                         Server::Start({pools, store}, absl::GetFlag(FLAGS_listen)));
  std::cout << "listening on " << server->address() << '\n' << std::flush;

  int received = 0;
  sigwait(&stop_signals, &received);
  spdlog::info("stopping on {}", received == SIGINT ? "SIGINT" : "SIGTERM");
  return Ok{};
}

}  // namespace
}  // namespace lossd::server

int main(int argc, char** argv) {
  const std::vector<std::string> words = lossd::ParseFlags(
      argc, argv, "lossd serves losses, embeddings and their gradients over gRPC.");
  spdlog::set_default_logger(spdlog::stderr_color_mt("lossd"));
  if (!words.empty()) {
    spdlog::error("{} is not a flag; see --help.", lossd::Quote(words.front()));
    return EXIT_FAILURE;
  }
  const lossd::Status status = lossd::server::Serve();
  if (!status.ok()) spdlog::error("{}", status.error().Message());
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
