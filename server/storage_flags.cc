#include "server/storage_flags.h"

#include <spdlog/spdlog.h>

#include "absl/flags/flag.h"
#include "absl/time/time.h"
#include "common/macros.h"
#include "server/checkpoints/loading.h"
#include "server/checkpoints/rescue.h"
#include "server/durations.h"
#include "server/machine.h"

ABSL_FLAG(std::string, data_dir, "",
          "The folder for checkpoints. Without one, a stop saves trained weights under "
          "$XDG_STATE_HOME/lossd. With 'none', nothing is saved.");
ABSL_FLAG(absl::Duration, checkpoint_interval, absl::Minutes(10),
          "How often a job's checkpoint is saved, if anything has changed. 0 is never.");
ABSL_FLAG(std::vector<std::string>, load, {},
          "Read-only residents: PATH or PATH:TENSOR, with commas between. A PATH is a safetensors "
          "file, or a Hugging Face model's folder or index.");
ABSL_FLAG(std::string, load_pool, "",
          "A pool to replicate the tensors of --load over. One that fits on no device is sharded "
          "over it.");
ABSL_FLAG(absl::Duration, lease_grace, absl::Seconds(10),
          "How long gradients, and unnamed tensors that are not trained, outlive their client's "
          "connection.");
ABSL_FLAG(std::optional<int64_t>, max_residents, std::nullopt,
          "Of all jobs. Each costs the host 4 KiB. By default, as many as fit in both 5% of the "
          "machine's memory and --memory_limit.");

namespace lossd::server {
namespace {

bool KeepsNothing() { return absl::GetFlag(FLAGS_data_dir) == "none"; }

void RememberGpus(const Pools& pools, DataDir& data_dir) {
  std::vector<std::string> names = NamesOf(pools.all().devices);
  names.insert(names.end(), pools.missing().begin(), pools.missing().end());
  std::erase_if(names, [](const std::string& name) { return name.starts_with("cpu:"); });
  data_dir.SetKnownGpus(names);
}

}  // namespace

Result<std::unique_ptr<DataDir>> DataDirFromFlags() {
  const std::string folder = absl::GetFlag(FLAGS_data_dir);
  if (folder.empty() || KeepsNothing()) return std::unique_ptr<DataDir>();
  AdoptRescue(folder);
  return DataDir::Open(folder);
}

Result<Jobs::Options> JobOptionsFromFlags(const Pools& pools) {
  constexpr int64_t kMost = 1 << 30;
  LOSSD_ASSIGN_OR_RETURN(const auto lease_grace, DurationOf(FLAGS_lease_grace, Zero::kRefused));
  LOSSD_ASSIGN_OR_RETURN(const Device* const host, pools.FindDevice("cpu:0", "devices"));
  const int64_t bytes = std::min(UsableMemory() / 20, host->memory().usage().limit);
  const int64_t residents =
      absl::GetFlag(FLAGS_max_residents).value_or(bytes / Bookkeeping::kResidentBytes);
  if (residents >= 1 && residents <= kMost) return Jobs::Options{lease_grace, residents};
  return BadOption("--max_residents", std::to_string(residents), absl::StrCat("from 1 to ", kMost),
                   "leave it out, to have it follow the memory.");
}

Result<Storage> Storage::FromFlags(const Pools& pools, Jobs& jobs,
                                   std::unique_ptr<DataDir> data_dir, Metrics& metrics) {
  LOSSD_ASSIGN_OR_RETURN(const auto interval,
                         DurationOf(FLAGS_checkpoint_interval, Zero::kAllowed));
  LOSSD_ASSIGN_OR_RETURN(const Pool* const pool, pools.FindPool(absl::GetFlag(FLAGS_load_pool)));
  for (const std::string& source : absl::GetFlag(FLAGS_load))
    LOSSD_RETURN_IF_ERROR(LoadReadOnly(pools, jobs.loaded(), source, pool));
  Storage storage(pools, jobs);
  if (data_dir == nullptr) {
    if (const Result<Path> home = RescueHome(); !home.ok() && !KeepsNothing())
      spdlog::warn("{}", home.error().Message());
    return storage;
  }
  RememberGpus(pools, *data_dir);
  LOSSD_ASSIGN_OR_RETURN(storage.checkpoints_,
                         Checkpoints::Open(pools, jobs, std::move(data_dir), interval,
                                           [&metrics] { metrics.CountCheckpointFailure(); }));
  return storage;
}

Status Storage::SaveAtStop() const {
  if (checkpoints_ != nullptr) return checkpoints_->SaveAll();
  return KeepsNothing() ? Ok{} : Rescue(*pools_, *jobs_);
}

}  // namespace lossd::server
