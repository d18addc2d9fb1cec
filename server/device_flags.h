#ifndef LOSSD_SERVER_DEVICE_FLAGS_H_
#define LOSSD_SERVER_DEVICE_FLAGS_H_

#include "server/devices/pools.h"

namespace lossd::server {

// The devices and pools that the command line asks for. Each device has passed its self-test.
// Without --devices, those of `known_gpus` that it does not find are marked as missing.
Result<Pools> PoolsFromFlags(const std::vector<std::string>& known_gpus);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICE_FLAGS_H_
