// The part of a backward call that concerns the residents which it trains.

#ifndef LOSSD_SERVER_ENGINE_ACCUMULATION_H_
#define LOSSD_SERVER_ENGINE_ACCUMULATION_H_

#include "server/engine/checked_call.h"

namespace lossd::server {

// Adds a violation for each of the call's `accumulate` that the ticket's group does not train.
void CheckAccumulated(const Call& call, const std::optional<Ticket>& ticket,
                      const CheckedCall& checked, Violations& violations);

// Gives `gradients` an entry for each parameter of `call`, so that jobs need not insert any.
void AddEntries(const CheckedCall& call, Gradients& gradients);

// Adds what an executed call wrote to its parameters' entries, in a job on its device. Only that
// device's jobs touch those entries.
Status Accumulate(CheckedCall& call, Gradients& gradients, Stream& stream);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_ACCUMULATION_H_
