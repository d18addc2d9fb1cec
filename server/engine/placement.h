// The placement rules of docs/api.md.

#ifndef LOSSD_SERVER_ENGINE_PLACEMENT_H_
#define LOSSD_SERVER_ENGINE_PLACEMENT_H_

#include <vector>

#include "server/engine/checked_call.h"

namespace lossd::server {

struct PlacedCall : CheckedCall {
  Device& home() const { return *sites[bound.home]; }

  const Pool* pool = nullptr;
  std::vector<Device*> sites;                // Its one device, or those of its shards.
  std::vector<std::shared_ptr<void>> loads;  // Count the call on them.
};

// Gives each call its devices, all in one pool. `named_pool` and `default_device` may be null.
Result<std::vector<PlacedCall>> PlaceCalls(const Pools& pools, const Pool* named_pool,
                                           Device* default_device, std::vector<CheckedCall> calls);

// The device of a new module, or of a tensor that is whole.
Result<Device*> PlaceTensor(const Pools& pools, const Placement& placement);

// Of a tensor of that type and shape.
Result<Layout> LayOutTensor(const Pools& pools, const Placement& placement, DType dtype,
                            const Shape& shape);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_PLACEMENT_H_
