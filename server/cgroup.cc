#include "server/cgroup.h"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"

namespace lossd::server {
namespace {

using std::filesystem::path;
using Words = std::vector<std::string>;

struct Mount {
  path root;  // The cgroup that it shows, which in a container may be the container's.
  path folder;
  bool is_version_2 = false;
  Words options;  // In version 1, the controllers are among them.
};

path Unescaped(const std::string& field) {
  std::string text;
  return absl::CUnescape(field, &text) ? text : field;
}

// A line is "ID PARENT DEVICE ROOT FOLDER ... - TYPE SOURCE OPTIONS".
std::vector<Mount> CgroupMounts(const path& process) {
  std::vector<Mount> mounts;
  std::ifstream file(process / "mountinfo");
  for (std::string line; std::getline(file, line);) {
    const Words fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type != "cgroup" && type != "cgroup2") continue;
    mounts.push_back({.root = Unescaped(fields[3]),
                      .folder = Unescaped(fields[4]),
                      .is_version_2 = type == "cgroup2",
                      .options = absl::StrSplit(fields.back(), ',')});
  }
  return mounts;
}

// No limit is written as "max", which is no number, or as -1.
void TightenTo(const path& cgroup, CgroupLimits& limits) {
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    if (int64_t bytes = 0; std::ifstream(cgroup / name) >> bytes)
      limits.memory = std::min(limits.memory, bytes);
  }

  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(cgroup / "cpu.max") >> quota >> period)) {
    std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) limits.cores = std::clamp<int64_t>(quota / period, 1, limits.cores);
}

}  // namespace

CgroupLimits ReadCgroupLimits(const path& process) {
  const std::vector<Mount> mounts = CgroupMounts(process);
  CgroupLimits limits;
  std::ifstream file(process / "cgroup");
  // A line is "ID:CONTROLLERS:CGROUP", with no controllers in version 2.
  for (std::string line; std::getline(file, line);) {
    const Words fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::string controller = fields[1].substr(0, fields[1].find(','));
    for (const Mount& mount : mounts) {
      if (controller.empty() ? !mount.is_version_2 : !absl::c_contains(mount.options, controller))
        continue;
      const path below = path(fields[2]).lexically_relative(mount.root);
      if (below.empty() || *below.begin() == "..") continue;
      path cgroup = mount.folder;
      TightenTo(cgroup, limits);
      for (const path& name : below) TightenTo(cgroup /= name, limits);
    }
  }
  return limits;
}

}  // namespace lossd::server
