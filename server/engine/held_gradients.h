// The requests that work on a rank's gradients between its backward calls.

#ifndef LOSSD_SERVER_ENGINE_HELD_GRADIENTS_H_
#define LOSSD_SERVER_ENGINE_HELD_GRADIENTS_H_

#include "server/engine/residents.h"

namespace lossd::server {

// `factors` go by the names of residents. It counts once, and changes nothing if it fails.
void ScaleGradients(const Engine& engine, const Ticket& ticket,
                    const std::map<std::string, float>& factors, const Cancellation& cancellation,
                    Done<Ok> done);

void CopyGradient(const Engine& engine, const Ticket& ticket, const ResidentRef& parameter,
                  const Naming& naming, const Cancellation& cancellation, ResidentDone done);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_HELD_GRADIENTS_H_
