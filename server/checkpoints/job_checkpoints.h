#ifndef LOSSD_SERVER_CHECKPOINTS_JOB_CHECKPOINTS_H_
#define LOSSD_SERVER_CHECKPOINTS_JOB_CHECKPOINTS_H_

#include "server/checkpoints/job_folder.h"
#include "server/jobs/jobs.h"

namespace lossd::server {

struct SaveOptions {
  Moment moment = Moment::kBetweenSteps;
  Cancellation waiting;  // Ends the wait for that moment.
  Cancellation writing;
};

// Saves and restores one job. Every method waits, and one thread may call them at a time.
// proto/lossd/v1 documents the requests.
class JobCheckpoints {
 public:
  JobCheckpoints(const Pools& pools, DataDir& data_dir, JobPtr job)
      : pools_(pools), job_(std::move(job)), folder_(data_dir, job_->name()) {}

  Job& job() const { return *job_; }

  // If memory is too short for all jobs, the greatest get it.
  struct Precedence {
    bool is_original = false;  // And no copy of another job's folder.
    bool has_its_devices = false;
    std::filesystem::file_time_type saved;

    auto operator<=>(const Precedence&) const = default;
  };
  Precedence PrecedenceAtStart() const;

  // Restores the newest, if there is one.
  Status Start();

  Result<Checkpoint> Save(const std::string& name, const SaveOptions& options);
  // Saves, unless a start would now restore what the job has.
  Status SaveIfNeeded(const SaveOptions& options);
  Result<Checkpoint> RollBack(const std::string& name, const Authority& authority,
                              const Cancellation& cancellation);
  Status Discard(const std::string& name);
  Status DeleteJob(const Authority& authority);

  // Whether a new one would do the same as this one from now on.
  bool RemembersNothing() const { return !saved_any_resident_ && !HasNamedResidents(); }

 private:
  bool HasNamedResidents() const;
  bool NeedsSave() const;
  Status RestoreFrom(const Checkpoint& checkpoint, const Authority& authority,
                     const Cancellation& cancellation);

  const Pools& pools_;
  const JobPtr job_;
  JobFolder folder_;
  std::optional<Checkpoint> saved_;  // The last that is known to be whole,
  int64_t saved_changes_ = -1;       // and the store's count that it has.
  bool saved_any_resident_ = false;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_JOB_CHECKPOINTS_H_
