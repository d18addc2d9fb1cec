// The part of a backward call that concerns the residents which it trains.

#ifndef LOSSD_SERVER_ENGINE_ACCUMULATION_H_
#define LOSSD_SERVER_ENGINE_ACCUMULATION_H_

#include <deque>

#include "server/engine/execution.h"

namespace lossd::server {

// Adds a violation for each of the call's `accumulate` that the ticket's group does not train.
void CheckAccumulated(const Call& call, const std::optional<Ticket>& ticket,
                      const CheckedCall& checked, Violations& violations);

// Adds a request's calls to a private copy of the gradients that they add to, in their order.
class Accumulation {
 public:
  Accumulation(Gradients earlier, bool has_several_ranks, Claimant claimant)
      : gradients_(std::move(earlier)),
        has_several_ranks_(has_several_ranks),
        claimant_(claimant) {}

  // Takes what a call that has succeeded wrote. The call must outlive the phase.
  Status Add(AdmittedCall& call, const Execution& execution, Phase& phase);

  // After the phase.
  Result<Gradients> Take() &&;

 private:
  // A task's, which only it writes.
  struct Outcome {
    const CheckedCall* call;
    Status status = Ok{};
  };

  void AddTask(Phase& phase, Device& device, const CheckedCall& call, const std::string& argument,
               absl::AnyInvocable<Status(Stream&)> work);
  void Recut(const CheckedCall& call, const CheckedArgument& argument, Terms& terms, Phase& phase);

  Gradients gradients_;
  const bool has_several_ranks_;
  const Claimant claimant_;
  std::map<std::string, Layout> layouts_;  // Of the parameters so far.
  std::deque<Outcome> outcomes_;
};

// Words a lack of memory as one for the gradient of the call's resident `argument`.
Error ForGradient(Error error, const CheckedCall& call, const std::string& argument);

// For a resident that has been moved or cast since the request was admitted.
Violation MovedMeanwhile(const std::string& argument);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_ACCUMULATION_H_
