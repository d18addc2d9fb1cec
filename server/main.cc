#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <csignal>
#include <iostream>
#include <thread>

#include "absl/flags/flag.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "common/flags.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/device_flags.h"
#include "server/ops/options.h"
#include "server/rpc/server.h"
#include "server/storage_flags.h"

ABSL_FLAG(std::string, listen, "127.0.0.1:50051",
          "HOST:PORT, where port 0 picks one, or unix:PATH.");
ABSL_FLAG(absl::Duration, lease_grace, absl::Seconds(10),
          "How long unnamed tensors outlive their client's connection.");
ABSL_FLAG(absl::Duration, failure_grace, absl::Seconds(5),
          "How long the other devices serve after one has failed, before the server exits.");

namespace lossd::server {
namespace {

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

// SIGINT and SIGTERM. Make it before any thread starts, so that no other takes them.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  // Returns whether one came in time.
  bool Await(absl::Duration longest) const {
    const timespec timeout = absl::ToTimespec(longest);
    const int received = sigtimedwait(&signals_, nullptr, &timeout);
    if (received > 0) spdlog::info("stopping on {}", received == SIGINT ? "SIGINT" : "SIGTERM");
    return received > 0;
  }

 private:
  sigset_t signals_;
};

Result<absl::Duration> Grace(const char* flag, absl::Duration grace, bool may_be_zero) {
  const bool long_enough =
      may_be_zero ? grace >= absl::ZeroDuration() : grace > absl::ZeroDuration();
  if (long_enough && grace <= absl::Hours(24)) return grace;
  return BadOption(flag, absl::FormatDuration(grace),
                   may_be_zero ? "from 0 to 24h" : "above 0 and at most 24h",
                   "write it like 30s or 5m.");
}

Status Health(const Pools& pools) {
  for (const Device* device : pools.all().devices) LOSSD_RETURN_IF_ERROR(device->Health());
  return Ok{};
}

// A GPU that has hung would keep the process from ending, and so from being restarted.
void ExitAfter(std::chrono::seconds wait) {
  std::thread([wait] {
    std::this_thread::sleep_for(wait);
    std::cerr << "A device's call has not ended, so lossd exits without it.\n";
    std::_Exit(EXIT_FAILURE);
  }).detach();
}

// Until a signal, or until a device fails: only a new process can use that again.
Status Serve() {
  const StopSignals stop;
  LOSSD_ASSIGN_OR_RETURN(const absl::Duration lease_grace,
                         Grace("--lease_grace", absl::GetFlag(FLAGS_lease_grace), false));
  LOSSD_ASSIGN_OR_RETURN(const absl::Duration failure_grace,
                         Grace("--failure_grace", absl::GetFlag(FLAGS_failure_grace), true));
  LOSSD_ASSIGN_OR_RETURN(const Pools pools, PoolsFromFlags());
  LogLayout(pools);
  Store store(absl::ToChronoMilliseconds(lease_grace));
  Trainer trainer(store);
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit is then an error like a full disk.
  LOSSD_ASSIGN_OR_RETURN(const auto checkpoints, StorageFromFlags(pools, store, trainer));
  LOSSD_ASSIGN_OR_RETURN(auto server, Server::Start({pools, store, trainer}, checkpoints.get(),
                                                    absl::GetFlag(FLAGS_listen)));
  std::cout << "listening on " << server->address() << '\n' << std::flush;

  bool stopped = false;
  while (!stopped && Health(pools).ok()) stopped = stop.Await(absl::Milliseconds(100));
  if (!stopped) {
    server->ReportUnhealthy();
    spdlog::warn("{} Health is NOT_SERVING, and the server stops in {}.",
                 Health(pools).error().violations[0].message, absl::FormatDuration(failure_grace));
    stop.Await(failure_grace);
    ExitAfter(kDrainTime + std::chrono::seconds(5));
  }
  server.reset();
  // After a failure, it works only if no resident was on that device alone.
  if (checkpoints != nullptr) LOSSD_RETURN_IF_ERROR(checkpoints->Close());
  return Health(pools);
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
