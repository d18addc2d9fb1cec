// What this process may use of its machine, for the defaults of the flags.

#ifndef LOSSD_SERVER_MACHINE_H_
#define LOSSD_SERVER_MACHINE_H_

#include <cstdint>

namespace lossd::server {

// Both respect the limits of a container's cgroup (version 2).
int UsableCores();
int64_t UsableMemory();

}  // namespace lossd::server

#endif  // LOSSD_SERVER_MACHINE_H_
