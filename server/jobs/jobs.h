#ifndef LOSSD_SERVER_JOBS_JOBS_H_
#define LOSSD_SERVER_JOBS_JOBS_H_

#include <memory>
#include <string>
#include <vector>

#include "server/devices/pools.h"
#include "server/jobs/job.h"

namespace lossd::server {

using JobPtr = std::shared_ptr<Job>;

// A server's jobs, and the loaded residents that they all see. It frees what absent clients have
// left when a device needs the memory. Thread-safe.
class Jobs {
 public:
  static constexpr size_t kMost = 1024;

  struct Options {
    Leases::Clock::duration lease_grace = std::chrono::seconds(10);
    int64_t max_residents = 1 << 20;
  };

  Jobs(const Pools& pools, const Options& options);
  Jobs(const Jobs&) = delete;
  Jobs& operator=(const Jobs&) = delete;
  ~Jobs();

  // Starts the job if it is new. It lasts while it has residents or the result is held, and after
  // that until its place is needed.
  Result<JobPtr> Open(const std::string& name);
  // For a job that is on disk, which no limit keeps out. The name must be valid.
  JobPtr Reopen(const std::string& name);

  // Oldest first.
  std::vector<JobPtr> All() const;
  // Of those that have anything to show, oldest first. The loaded residents have no name.
  std::vector<JobUsage> Usage();

  Store& loaded() { return loaded_; }

  // As Trainer::Close, for every job, present and future.
  void Close();

 private:
  struct Entry {
    JobPtr job;
    int64_t started = 0;  // Both are counts of Opens.
    int64_t used = 0;
  };

  JobPtr OpenLocked(const std::string& name);
  JobPtr TakeIdlest();
  // With no device, of the host's bookkeeping.
  bool Relieve(const Device* device, int64_t bytes, const void* asking);

  const Pools& pools_;
  const Leases::Clock::duration lease_grace_;
  const Bookkeeping bookkeeping_;
  Store loaded_;
  mutable std::mutex mutex_;
  std::map<std::string, Entry> jobs_;
  int64_t opens_ = 0;
  bool closed_ = false;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_JOBS_JOBS_H_
