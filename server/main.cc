#include <fcntl.h>
#include <malloc.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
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
#include "server/framework/options.h"
#include "server/listen_flags.h"
#include "server/machine.h"
#include "server/monitor/http_port.h"
#include "server/monitor/logs.h"
#include "server/rpc/server.h"
#include "server/stop_signals.h"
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
ABSL_FLAG(absl::Duration, failure_grace, absl::Seconds(5),
          "How long the other devices serve after one has failed, before the server exits.");
ABSL_FLAG(int, parent_pid, 0,
          "The process that starts it. Once that has ended, it stops as at SIGTERM.");

namespace lossd::server {
namespace {

// gRPC takes its buffers from malloc, which hands them back to the system between chunks, to be
// faulted in again. These thresholds are the highest to which glibc would adapt by itself.
// It must come before the first thread, which fixes the number of arenas.
void KeepFreedBuffers(int64_t buffer_limit) {
  constexpr int kKeptByAnArena = 64 << 20;
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, kKeptByAnArena);
  mallopt(M_ARENA_MAX, static_cast<int>(std::clamp<int64_t>(buffer_limit / kKeptByAnArena, 1, 8)));
}

// gRPC then wakes for whole frames and not for each packet, which takes a tenth off a large upload.
void ReadWholeFrames() { setenv("GRPC_EXPERIMENTS", "tcp_frame_size_tuning,tcp_rcv_lowat", 0); }

// Near its quota, gRPC would close every new connection until it next looked at its memory, which a
// server that has gone idle does only after thousands of them. These levels are never reached. At
// the quota it still resets streams.
void KeepAcceptingConnections() {
  setenv("GRPC_EXPERIMENTAL_TARGET_MEMORY_PRESSURE", "2", 1);
  setenv("GRPC_EXPERIMENTAL_MEMORY_PRESSURE_THRESHOLD", "2", 1);
}

// Else the next file to be opened would get what is printed.
void FillClosedOutputs() {
  for (int standard = STDIN_FILENO; standard <= STDERR_FILENO; ++standard) {
    if (fcntl(standard, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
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

// A GPU that has hung would keep the process from ending, and so from being restarted. This is
// no Timer, since another's callback may be stuck in freeing that GPU's memory.
void ExitAfter(std::chrono::seconds wait) {
  std::thread([wait] {
    std::this_thread::sleep_for(wait);
    spdlog::error("a device's call has not ended, so lossd exits without it");
    std::_Exit(EXIT_FAILURE);
  }).detach();
}

// After a failure, a job's checkpoint works only if none of its residents was on that device alone.
Status Close(Server& server, const Storage& storage, const Pools& pools) {
  constexpr auto kMoment = std::chrono::seconds(2);
  if (!Health(pools).ok()) ExitAfter(std::chrono::minutes(30));
  // Whoever stops the server may not wait for a slow request, so what there is goes to disk now.
  if (!server.Stop(kMoment)) std::ignore = storage.SaveAtStop();
  const bool has_drained = server.Stop(kDrainTime);
  Status status = storage.SaveAtStop();
  if (status.ok()) status = Health(pools);
  if (!Health(pools).ok()) ExitAfter(kMoment);
  if (has_drained) return status;
  if (!status.ok()) spdlog::error("{}", status.error().Message());
  spdlog::warn("a request has not ended, so lossd exits without it");
  std::_Exit(status.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
}

// Until a signal, or until a device fails: only a new process can use that again.
Status Serve() {
  const StopSignals stop;
  RaiseOpenFileLimit();
  LOSSD_ASSIGN_OR_RETURN(const auto failure_grace, DurationOf(FLAGS_failure_grace, Zero::kAllowed));
  LOSSD_ASSIGN_OR_RETURN(const auto delay, DurationOf(FLAGS_shutdown_delay, Zero::kAllowed));
  LOSSD_ASSIGN_OR_RETURN(const ListenOptions listen, ListenOptionsFromFlags());
  KeepFreedBuffers(listen.buffer_limit);
  const int max_queued_calls = absl::GetFlag(FLAGS_max_queued_calls);
  if (max_queued_calls < 1) {
    return BadOption("--max_queued_calls", std::to_string(max_queued_calls), "at least 1",
                     "raise it.");
  }
  LOSSD_ASSIGN_OR_RETURN(std::unique_ptr<DataDir> data_dir, DataDirFromFlags());
  LOSSD_ASSIGN_OR_RETURN(const Pools pools, PoolsFromFlags(data_dir ? data_dir->KnownGpus()
                                                                    : std::vector<std::string>()));
  LogLayout(pools);
  LOSSD_ASSIGN_OR_RETURN(const Jobs::Options job_options, JobOptionsFromFlags(pools));
  Jobs jobs(pools, job_options);
  const ReplyBuffers replies(pools, listen.buffer_limit / 2);
  Metrics metrics(pools, jobs, replies);
  // Before a checkpoint is restored, which may take longer than a probe would wait.
  std::unique_ptr<HttpPort> http;
  if (const std::string address = absl::GetFlag(FLAGS_http_listen); !address.empty()) {
    LOSSD_ASSIGN_OR_RETURN(http, HttpPort::Start(address, metrics));
  }
  LOSSD_ASSIGN_OR_RETURN(const Storage storage,
                         Storage::FromFlags(pools, jobs, std::move(data_dir), metrics));
  LOSSD_ASSIGN_OR_RETURN(const auto server, Server::Start({pools, jobs, replies, metrics,
                                                           storage.checkpoints(), max_queued_calls},
                                                          listen));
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
  if (!Health(pools).ok()) {
    spdlog::warn("{} Health is NOT_SERVING, and the server stops in {}.",
                 Health(pools).error().violations[0].message,
                 absl::FormatDuration(absl::FromChrono(failure_grace)));
    if (!stopped) stop.Await(failure_grace);
  }
  return Close(*server, storage, pools);
}

}  // namespace
}  // namespace lossd::server

int main(int argc, char** argv) {
  lossd::server::FillClosedOutputs();
  lossd::server::ReadWholeFrames();
  lossd::server::KeepAcceptingConnections();
  const std::vector<std::string> words = lossd::ParseFlags(
      argc, argv, "lossd serves losses, embeddings and their gradients over gRPC.",
      {.paths = {"listen", "data_dir", "load", "token_file", "tls_cert", "tls_key",
                 "tls_client_ca"},
       .lists = {"devices", "pools", "load"}});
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
