#ifndef LOSSD_SERVER_CGROUP_H_
#define LOSSD_SERVER_CGROUP_H_

#include <cstdint>
#include <filesystem>

namespace lossd::server {

// Each is INT64_MAX, or near it, where there is no limit.
struct CgroupLimits {
  int64_t cores = INT64_MAX;  // Rounded down, but at least 1.
  int64_t memory = INT64_MAX;
};

// The tightest limits of a process's cgroups and those above them, in version 1 or 2. `process` is
// its folder in /proc.
CgroupLimits ReadCgroupLimits(const std::filesystem::path& process);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CGROUP_H_
