#ifndef LOSSD_SERVER_ENGINE_EXECUTION_H_
#define LOSSD_SERVER_ENGINE_EXECUTION_H_

#include <optional>

#include "server/devices/device_times.h"
#include "server/engine/admission.h"
#include "server/runtime/executor.h"

namespace lossd::server {

// Runs an admitted call whose bytes have all arrived: checks the values, and computes. It writes
// only the call's own buffers. A call on one device takes one phase, and a sharded one a phase for
// each stage.
class Execution {
 public:
  // `when_over` runs once, on any thread.
  Execution(AdmittedCall& call, Cancellation cancellation, Claimant claimant,
            std::function<void()> when_over);
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;

  bool IsOver() const { return !status_.ok() || executor_->IsDone(); }
  const Status& status() const { return status_; }

  // Until it is over, each phase is to get its tasks. AfterPhase follows every one.
  void AddTasks(Phase& phase);
  void AfterPhase();

  Seconds computing(int site) const { return sites_[site].computing; }

  // Once it has succeeded. A kept output is still in `output`.
  CallResult Results() const;
  int64_t Word(size_t slot) const { return executor_->words()[slot].value_or(0); }

 private:
  // Only its own device's tasks write to it.
  struct SiteState {
    Status status = Ok{};
    Seconds computing{};
  };

  CallPlan Emit() const;
  TaskState TakeTurn(int site, const DeviceTurn& turn);
  Result<TaskState> Advance(int site, Stream& stream);
  Status CopyArguments() const;
  Status EndStage();
  Status AllocateLateResults(const CallPlan& plan);

  AdmittedCall& call_;
  const Cancellation cancellation_;
  const Claimant claimant_;
  const std::function<void()> when_over_;
  std::vector<SiteState> sites_;
  std::optional<Executor> executor_;
  std::optional<size_t> awaited_count_;
  bool has_begun_ = false;
  Status status_ = Ok{};
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_EXECUTION_H_
