// What docs/sharding.md asks of a call's sharded arguments.

#ifndef LOSSD_SERVER_ENGINE_SHARDING_H_
#define LOSSD_SERVER_ENGINE_SHARDING_H_

#include "server/engine/checked_call.h"

namespace lossd::server {

// Fails unless the op takes shards wherever a bound call has them, and its weights are cut alike.
Status CheckShards(const CheckedCall& call);

// The first argument that is cut over several devices, or null.
const CheckedArgument* FindCut(const CheckedCall& call);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_SHARDING_H_
