#ifndef LOSSD_SERVER_ENGINE_EXECUTION_H_
#define LOSSD_SERVER_ENGINE_EXECUTION_H_

#include "server/engine/checked_call.h"
#include "server/runtime/phase.h"

namespace lossd::server {

// Runs an admitted call whose bytes have all arrived: checks the values, then computes. It writes
// only the call's own buffers.
class Execution {
 public:
  explicit Execution(CheckedCall& call) : call_(call) {}
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;

  // In a task on the call's device. It pauses between the turns of a loop, which may run for far
  // longer than its memory suggests. No kernel is pending when it returns.
  Result<TaskState> Advance(const Cancellation& cancellation, Stream& stream);

  // Once it is done. A kept output is still in `output`.
  CallResult Results() const;

 private:
  Status Begin();
  TaskState LaunchLoops(const Cancellation& cancellation, Stream& stream);
  Status AllocateLateResult(Program::LateResult late);

  CheckedCall& call_;
  Program::Memory memory_;
  std::vector<Program::Stage> stages_;
  size_t stage_ = 0;  // What is to be launched next.
  size_t loop_ = 0;
  int64_t turn_ = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_EXECUTION_H_
