// What this process may use of its machine, for the defaults of the flags.

#ifndef LOSSD_SERVER_MACHINE_H_
#define LOSSD_SERVER_MACHINE_H_

#include <cstdint>

namespace lossd::server {

// Both respect the limits of its cgroups.
int UsableCores();
int64_t UsableMemory();

// Raises the soft limit, which is often 1,024, to the hard one.
void RaiseOpenFileLimit();
int OpenFileLimit();

}  // namespace lossd::server

#endif  // LOSSD_SERVER_MACHINE_H_
