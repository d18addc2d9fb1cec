#include "server/cgroup.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "absl/strings/str_cat.h"

namespace lossd::server {
namespace {

// A process's folder in /proc, and its cgroups, made of plain files.
class Cgroups : public testing::Test {
 protected:
  ~Cgroups() override { std::filesystem::remove_all(folder_); }

  void Append(const std::string& name, const std::string& line) const {
    std::filesystem::create_directories((folder_ / name).parent_path());
    std::ofstream(folder_ / name, std::ios::app) << line << '\n';
  }

  void Mount(const std::string& root, const std::string& name, const std::string& rest) const {
    Append("mountinfo", absl::StrCat("30 25 0:26 ", root, " ", (folder_ / name).string(),
                                     " rw,nosuid shared:4 - ", rest));
  }

  std::pair<int64_t, int64_t> CoresAndMemory() const {
    const CgroupLimits limits = ReadCgroupLimits(folder_);
    return {limits.cores, limits.memory};
  }

 private:
  const std::filesystem::path folder_ = absl::StrCat(testing::TempDir(), "cgroups-", getpid());
};

using Limits = std::pair<int64_t, int64_t>;

TEST_F(Cgroups, WithNoneThereIsNoLimit) {
  EXPECT_EQ(CoresAndMemory(), Limits(INT64_MAX, INT64_MAX));
}

TEST_F(Cgroups, TheTightestAncestorCountsAndASiblingDoesNot) {
  Mount("/", "v2", "cgroup2 cgroup2 rw");
  Append("cgroup", "0::/jobs/job:7/step");
  Append("v2/jobs/memory.max", "9000");
  Append("v2/jobs/cpu.max", "350000 100000");
  Append("v2/jobs/job:7/memory.max", "5000");
  Append("v2/jobs/job:7/cpu.max", "800000 100000");
  Append("v2/jobs/job:7/step/memory.max", "max");
  Append("v2/jobs/job:7/step/cpu.max", "max 100000");
  Append("v2/jobs/other/memory.max", "10");
  EXPECT_EQ(CoresAndMemory(), Limits(3, 5000));
}

TEST_F(Cgroups, AContainerSeesItsOwnAtTheTop) {
  Mount("/", "with\\040space", "cgroup2 cgroup2 rw");
  Append("cgroup", "0::/");
  Append("with space/memory.max", "7000");
  Append("with space/memory.high", "6000");
  Append("with space/cpu.max", "50000 100000");
  EXPECT_EQ(CoresAndMemory(), Limits(1, 6000));
}

TEST_F(Cgroups, InVersion1EachControllerHasItsOwnPath) {
  Mount("/", "unified", "cgroup2 cgroup2 rw");
  Mount("/", "cpu", "cgroup cgroup rw,cpu,cpuacct");
  Mount("/docker/abc", "memory", "cgroup cgroup rw,memory");
  Mount("/docker/other", "others", "cgroup cgroup rw,memory");
  Append("cgroup", "5:memory:/docker/abc/inner\n4:cpu,cpuacct:/batch\n3:cpuset:/decoy\n0::/");
  Append("cpu/cpu.cfs_quota_us", "-1");
  Append("cpu/cpu.cfs_period_us", "100000");
  Append("cpu/batch/cpu.cfs_quota_us", "100000");
  Append("cpu/batch/cpu.cfs_period_us", "25000");
  Append("memory/memory.limit_in_bytes", "9223372036854771712");
  Append("memory/inner/memory.limit_in_bytes", "4096");
  Append("memory/decoy/memory.limit_in_bytes", "10");
  Append("others/memory.limit_in_bytes", "10");
  EXPECT_EQ(CoresAndMemory(), Limits(4, 4096));
}

}  // namespace
}  // namespace lossd::server
