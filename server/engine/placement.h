// The placement rules of docs/api.md.

#ifndef LOSSD_SERVER_ENGINE_PLACEMENT_H_
#define LOSSD_SERVER_ENGINE_PLACEMENT_H_

#include <vector>

#include "server/engine/checked_call.h"

namespace lossd::server {

// Gives each call its device, all in one pool. `named_pool` and `default_device` may be null.
Status PlaceCalls(const Pools& pools, const Pool* named_pool, Device* default_device,
                  std::vector<CheckedCall>& calls);

// The device of a new tensor or module.
Result<Device*> PlaceTensor(const Pools& pools, const Placement& placement);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_PLACEMENT_H_
