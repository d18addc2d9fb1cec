// The part of a backward call that concerns the residents which it trains.

#ifndef LOSSD_SERVER_ENGINE_ACCUMULATION_H_
#define LOSSD_SERVER_ENGINE_ACCUMULATION_H_

#include "server/engine/checked_call.h"

namespace lossd::server {

// Adds a violation for each of the call's `accumulate` that the ticket's group does not train.
void CheckAccumulated(const Call& call, const std::optional<Ticket>& ticket,
                      const CheckedCall& checked, Violations& violations);

// Gives `gradients` an entry for each parameter of `call`, so that tasks need not insert any.
void AddEntries(const CheckedCall& call, Gradients& gradients);

// Adds what an executed call wrote to its parameters' entries, in a task on its device. Only that
// device's tasks touch those entries.
Status Accumulate(CheckedCall& call, Gradients& gradients, Stream& stream);

// Words a lack of memory as one for the gradient of the call's resident `argument`.
Error ForGradient(Error error, const CheckedCall& call, const std::string& argument);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_ACCUMULATION_H_
