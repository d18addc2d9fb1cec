// Tensors in memory that the client can rewrite at any moment. A device computes on floats where
// they lie, if that is in its own memory, since no kernel takes an address from those. Indices are
// copied before they are checked, and so is everything that lies elsewhere.

#ifndef LOSSD_SERVER_ENGINE_SHARED_TENSORS_H_
#define LOSSD_SERVER_ENGINE_SHARED_TENSORS_H_

#include <memory>
#include <vector>

#include "server/engine/admission.h"

namespace lossd::server {

// What a region needs, to take every result that it can.
int64_t RegionBytes(const std::vector<CheckedCall>& calls);

// Gives results their places in `region`, while they fit. Shards get none, and nor do small results
// on the host.
void PlaceResults(const SharedRegion& region, std::vector<AdmittedCall>& calls);

// The client's memory, if the device is to use that as the tensor's buffer; else null.
std::shared_ptr<void> InPlace(const AdmittedCall& call, const CheckedArgument& argument);
std::shared_ptr<void> InPlace(const AdmittedCall& call, size_t result);

// For the others. They take time, so call them from a task.
Status CopySharedArguments(const AdmittedCall& call);
Status CopySharedResults(const AdmittedCall& call);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_SHARED_TENSORS_H_
