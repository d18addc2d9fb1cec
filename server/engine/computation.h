// The path of a compute request: check, place, admit, receive, run.

#ifndef LOSSD_SERVER_ENGINE_COMPUTATION_H_
#define LOSSD_SERVER_ENGINE_COMPUTATION_H_

#include <vector>

#include "absl/functional/any_invocable.h"
#include "server/engine/shared_tensors.h"

namespace lossd::server {

// A request that holds all the memory that it needs. Dropping it gives that back.
class Computation {
 public:
  using Done = absl::AnyInvocable<void(Result<std::vector<CallResult>>)>;

  // How things stood when the request came.
  struct Arrival {
    std::chrono::steady_clock::time_point time;
    int64_t restores = 0;
    Claimant claimant;
  };

  // Checks, places and admits. Never waits, and reports every fault of the first step that fails.
  static Result<Computation> Prepare(const Engine& engine, const ComputeRequest& request);

  // Only checks, and gives the bytes that a region needs for the results.
  static Result<int64_t> Preview(const Engine& engine, const ComputeRequest& request);

  // The memory that the caller must fill before Run, in the order of the stream.
  std::vector<Upload> Uploads() const;

  // Of the tensors that go back to the client in messages.
  int64_t ResultBytes() const;

  const Device& first_device() const { return calls_.front().home(); }

  // Starts every call on its device. `done` runs once, on any thread and maybe before this returns,
  // when all have ended and their inputs and workspace are free. Outputs are kept, and gradients
  // added, only if every call succeeded. A cancellation ends the queued calls at once, and stops
  // those that are running.
  void Run(const Cancellation& cancellation, Done done) &&;

 private:
  Computation(Engine engine, std::vector<AdmittedCall> calls, std::optional<Ticket> ticket,
              const Arrival& arrival)
      : engine_(std::move(engine)),
        ticket_(std::move(ticket)),
        arrival_(arrival),
        calls_(std::move(calls)) {}

  Engine engine_;
  std::optional<Ticket> ticket_;
  Arrival arrival_;
  std::vector<AdmittedCall> calls_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_COMPUTATION_H_
