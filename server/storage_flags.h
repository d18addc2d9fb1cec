#ifndef LOSSD_SERVER_STORAGE_FLAGS_H_
#define LOSSD_SERVER_STORAGE_FLAGS_H_

#include "server/checkpoints/checkpoints.h"
#include "server/monitor/metrics.h"

namespace lossd::server {

// Null without a folder in --data_dir.
Result<std::unique_ptr<DataDir>> DataDirFromFlags();

Result<Jobs::Options> JobOptionsFromFlags(const Pools& pools);

// Where a server's residents come from at its start, and go at its stop.
class Storage {
 public:
  // Fills the jobs from --load, and from `data_dir`, which may be null.
  static Result<Storage> FromFlags(const Pools& pools, Jobs& jobs,
                                   std::unique_ptr<DataDir> data_dir, Metrics& metrics);

  // Null without a folder.
  Checkpoints* checkpoints() const { return checkpoints_.get(); }

  // Once no request can change anything.
  Status SaveAtStop() const;

 private:
  Storage(const Pools& pools, Jobs& jobs) : pools_(&pools), jobs_(&jobs) {}

  const Pools* pools_;
  Jobs* jobs_;
  std::unique_ptr<Checkpoints> checkpoints_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STORAGE_FLAGS_H_
