#ifndef LOSSD_SERVER_STOP_SIGNALS_H_
#define LOSSD_SERVER_STOP_SIGNALS_H_

#include <chrono>
#include <csignal>

namespace lossd::server {

// Takes every signal that would end the process, but those of a fault, so that a checkpoint is
// saved first. Make it before any thread starts, so that no other takes them.
class StopSignals {
 public:
  StopSignals();

  // Returns whether one came in time.
  bool Await(std::chrono::milliseconds longest) const;

 private:
  sigset_t signals_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STOP_SIGNALS_H_
