#include "server/stop_signals.h"

#include <spdlog/spdlog.h>

#include <map>
#include <string>

#include "absl/time/time.h"

namespace lossd::server {
namespace {

// Not SIGPROF, which is a profiler's.
std::map<int, std::string> SignalNames() {
  std::map<int, std::string> names = {
      {SIGINT, "SIGINT"},   {SIGTERM, "SIGTERM"},     {SIGHUP, "SIGHUP"},
      {SIGQUIT, "SIGQUIT"}, {SIGUSR1, "SIGUSR1"},     {SIGUSR2, "SIGUSR2"},
      {SIGALRM, "SIGALRM"}, {SIGXCPU, "SIGXCPU"},     {SIGPWR, "SIGPWR"},
      {SIGIO, "SIGIO"},     {SIGVTALRM, "SIGVTALRM"}, {SIGSTKFLT, "SIGSTKFLT"}};
  for (int number = SIGRTMIN; number <= SIGRTMAX; ++number)
    names[number] = "signal " + std::to_string(number);
  return names;
}

// As nohup does with SIGHUP.
bool IsIgnored(int number) {
  struct sigaction action = {};
  return sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

}  // namespace

StopSignals::StopSignals() {
  sigemptyset(&signals_);
  for (const auto& [number, name] : SignalNames()) {
    if (number == SIGINT || number == SIGTERM || !IsIgnored(number)) sigaddset(&signals_, number);
  }
  pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  // The log's reader may end first, and a limit on a file's size is an error like a full disk.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

bool StopSignals::Await(std::chrono::milliseconds longest) const {
  const timespec timeout = absl::ToTimespec(absl::FromChrono(longest));
  const int received = sigtimedwait(&signals_, nullptr, &timeout);
  if (received > 0) spdlog::info("stopping on {}", SignalNames()[received]);
  return received > 0;
}

}  // namespace lossd::server
