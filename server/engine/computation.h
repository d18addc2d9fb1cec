// The path of a compute request: check, place, admit, receive, run.

#ifndef LOSSD_SERVER_ENGINE_COMPUTATION_H_
#define LOSSD_SERVER_ENGINE_COMPUTATION_H_

#include <vector>

#include "absl/functional/any_invocable.h"
#include "server/engine/checked_call.h"

namespace lossd::server {

// A request that holds all the memory that it needs. Dropping it gives that back.
class Computation {
 public:
  using Done = absl::AnyInvocable<void(Result<std::vector<CallResult>>)>;

  // Checks, places and admits. Never waits, and reports every fault of the first step that fails.
  static Result<Computation> Prepare(const Engine& engine, const ComputeRequest& request);

  // The buffers that the caller must fill before Run, in the order of the stream.
  std::vector<Upload> Uploads() const;

  // Starts every call on its device. `done` runs once, on a device's thread, when all have ended
  // and their inputs and workspace are free. Kept outputs appear only if every call succeeded.
  // After a cancellation, no further call starts and nothing is kept.
  void Run(Cancellation cancellation, Done done) &&;

 private:
  Computation(Store& store, std::vector<CheckedCall> calls)
      : store_(&store), calls_(std::move(calls)) {}

  Store* store_;
  std::vector<CheckedCall> calls_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_COMPUTATION_H_
