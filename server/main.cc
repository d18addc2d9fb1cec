
#include <malloc.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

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
#include "server/durations.h"
#include "server/listen_flags.h"
#include "server/machine.h"
#include "server/monitor/http_port.h"
#include "server/monitor/logs.h"
#include "server/ops/options.h"
#include "server/rpc/server.h"
#include "server/storage_flags.h"

ABSL_FLAG(std::string, http_listen, "",
          "HOST:PORT, in numbers, for /metrics, /healthz and /readyz over plain HTTP.");
ABSL_FLAG(std::string, log_format, "text", "text or json.");
ABSL_FLAG(std::string, log_level, "info",
          "error, warning, info for failed requests too, or debug for every request.");
ABSL_FLAG(int, max_queued_calls, lossd::server::kDefaultMaxQueuedCalls,
          "A device that has this many calls open refuses further requests as OVERLOADED.");
ABSL_FLAG(absl::Duration, shutdown_delay, absl::ZeroDuration(),
          "How long it goes on serving after SIGTERM, as not ready, so that balancers can notice.");
ABSL_FLAG(absl::Duration, lease_grace, absl::Seconds(10),
          "How long unnamed tensors outlive their client's connection.");
ABSL_FLAG(absl::Duration, failure_grace, absl::Seconds(5),
          "How long the other devices serve after one has failed, before the server exits.");
ABSL_FLAG(int, parent_pid, 0,
          "The process that starts it. Once that has ended, it stops as at SIGTERM.");

namespace lossd::server {
namespace {

// gRPC takes its buffers from malloc, which hands them back to the system between chunks, to be
// faulted in again. These thresholds are the highest to which glibc would adapt by itself.
void KeepFreedBuffers() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  mallopt(M_ARENA_MAX, 8);  // Each keeps that much.
}

// gRPC then wakes for whole frames and not for each packet, which takes a tenth off a large upload.
void ReadWholeFrames() { setenv("GRPC_EXPERIMENTS", "tcp_frame_size_tuning,tcp_rcv_lowat", 0); }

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
  bool Await(std::chrono::milliseconds longest) const {
    const timespec timeout = absl::ToTimespec(absl::FromChrono(longest));
    const int received = sigtimedwait(&signals_, nullptr, &timeout);
    if (received > 0) spdlog::info("stopping on {}", received == SIGINT ? "SIGINT" : "SIGTERM");
    return received > 0;
  }

 private:
  sigset_t signals_;
};

// Asked again and again, since the kernel's own signal comes when the parent's thread ends.
bool HasLostParent() {
  const int parent = absl::GetFlag(FLAGS_parent_pid);
  if (parent == 0 || getppid() == parent) return false;
  spdlog::info("stopping, since process {} is no longer its parent", parent);
  return true;
}

Status Health(const Pools& pools) {
  for (const Device* device : pools.all().devices) LOSSD_RETURN_IF_ERROR(device->Health());
  return Ok{};
}

// A GPU that has hung would keep the process from ending, and so from being restarted.
class Watchdog {
 public:
  // Replaces the earlier deadline.
  void ExitAfter(std::chrono::seconds wait) {
    std::thread([wait, turn = turn_, own = ++*turn_] {
      std::this_thread::sleep_for(wait);
      if (*turn != own) return;
      spdlog::error("a device's call has not ended, so lossd exits without it");
      std::_Exit(EXIT_FAILURE);
    }).detach();
  }

 private:
  const std::shared_ptr<std::atomic<int>> turn_ = std::make_shared<std::atomic<int>>(0);
};

Status Close(std::unique_ptr<Server> server, Checkpoints* checkpoints) {
  server.reset();
  return checkpoints != nullptr ? checkpoints->Close() : Ok{};
}

// The checkpoint works only if no resident was on the failed device alone.
Status CloseAfterFailure(std::unique_ptr<Server> server, Checkpoints* checkpoints) {
  constexpr auto kMoment = std::chrono::seconds(5);
  Watchdog watchdog;
  watchdog.ExitAfter(kDrainTime + kMoment);
  server.reset();
  watchdog.ExitAfter(std::chrono::minutes(30));
  Status saved = Close(nullptr, checkpoints);
  watchdog.ExitAfter(kMoment);
  return saved;
}

// Until a signal, or until a device fails: only a new process can use that again.
Status Serve() {
  const StopSignals stop;
  std::signal(SIGPIPE, SIG_IGN);  // The log's reader may end first, and a checkpoint is still due.
  RaiseOpenFileLimit();
  LOSSD_ASSIGN_OR_RETURN(const auto lease_grace, DurationOf(FLAGS_lease_grace, Zero::kRefused));
  LOSSD_ASSIGN_OR_RETURN(const auto failure_grace, DurationOf(FLAGS_failure_grace, Zero::kAllowed));
  LOSSD_ASSIGN_OR_RETURN(const auto delay, DurationOf(FLAGS_shutdown_delay, Zero::kAllowed));
  LOSSD_ASSIGN_OR_RETURN(const ListenOptions listen, ListenOptionsFromFlags());
  const int max_queued_calls = absl::GetFlag(FLAGS_max_queued_calls);
  if (max_queued_calls < 1) {
    return BadOption("--max_queued_calls", std::to_string(max_queued_calls), "at least 1",
                     "raise it.");
  }
  LOSSD_ASSIGN_OR_RETURN(const Pools pools, PoolsFromFlags());
  LogLayout(pools);
  const ReplyBuffers replies(pools, listen.buffer_limit / 2);
  Metrics metrics(pools, replies);
  // Before a checkpoint is restored, which may take longer than a probe would wait.
  std::unique_ptr<HttpPort> http;
  if (const std::string address = absl::GetFlag(FLAGS_http_listen); !address.empty()) {
    LOSSD_ASSIGN_OR_RETURN(http, HttpPort::Start(address, metrics));
  }
  Store store(lease_grace);
  Trainer trainer(store);
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit is then an error like a full disk.
  LOSSD_ASSIGN_OR_RETURN(const auto checkpoints, StorageFromFlags(pools, store, trainer, metrics));
  LOSSD_ASSIGN_OR_RETURN(auto server,
                         Server::Start({pools, store, trainer, max_queued_calls, &metrics}, replies,
                                       checkpoints.get(), metrics, listen));
  if (http != nullptr) http->SetReady(true);
  std::cout << "listening on " << server->address() << '\n';
  if (http != nullptr) std::cout << "HTTP on " << http->address() << '\n';
  std::cout << std::flush;

  bool stopped = false;
  while (!stopped && Health(pools).ok())
    stopped = stop.Await(std::chrono::milliseconds(100)) || HasLostParent();
  server->ReportUnhealthy();
  if (http != nullptr) http->SetReady(false);
  if (stopped) stop.Await(delay);  // A second signal cuts it short.
  if (Health(pools).ok()) {
    LOSSD_RETURN_IF_ERROR(Close(std::move(server), checkpoints.get()));
  } else {
    spdlog::warn("{} Health is NOT_SERVING, and the server stops in {}.",
                 Health(pools).error().violations[0].message,
                 absl::FormatDuration(absl::FromChrono(failure_grace)));
    if (!stopped) stop.Await(failure_grace);
    LOSSD_RETURN_IF_ERROR(CloseAfterFailure(std::move(server), checkpoints.get()));
  }
  return Health(pools);
}

}  // namespace
}  // namespace lossd::server

int main(int argc, char** argv) {
  lossd::server::KeepFreedBuffers();
  lossd::server::ReadWholeFrames();
  const std::vector<std::string> words = lossd::ParseFlags(
      argc, argv, "lossd serves losses, embeddings and their gradients over gRPC.");
  lossd::Status status =
      lossd::server::StartLogs(absl::GetFlag(FLAGS_log_format), absl::GetFlag(FLAGS_log_level));
  if (!words.empty()) {
    spdlog::error("{} is not a flag; see --help.", lossd::Quote(words.front()));
    return EXIT_FAILURE;
  }
  if (status.ok()) status = lossd::server::Serve();
  if (!status.ok()) spdlog::error("{}", status.error().Message());
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
