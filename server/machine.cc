#include "server/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "server/cgroup.h"

namespace lossd::server {

int UsableCores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return static_cast<int>(std::min<int64_t>(cores, ReadCgroupLimits("/proc/self").cores));
}

int64_t UsableMemory() {
  const int64_t physical = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(physical, ReadCgroupLimits("/proc/self").memory);
}

void RaiseOpenFileLimit() {
  rlimit files = {};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

int OpenFileLimit() { return static_cast<int>(std::min<int64_t>(sysconf(_SC_OPEN_MAX), INT_MAX)); }

}  // namespace lossd::server
