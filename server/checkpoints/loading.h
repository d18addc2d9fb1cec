#ifndef LOSSD_SERVER_CHECKPOINTS_LOADING_H_
#define LOSSD_SERVER_CHECKPOINTS_LOADING_H_

#include "server/devices/pools.h"
#include "server/store/store.h"

namespace lossd::server {

// Makes read-only residents of a model's tensors: all of them for "PATH", and one for
// "PATH:TENSOR". PATH is a safetensors file, an index of shards, or a folder that has one of those.
// With a `pool`, they are replicated over it. One that fits on no device is sharded. It takes time.
Status LoadReadOnly(const Pools& pools, Store& store, const std::string& source, const Pool* pool);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_LOADING_H_
