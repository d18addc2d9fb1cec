#include "server/checkpoints/job_checkpoints.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/macros.h"
#include "common/names.h"
#include "common/text.h"
#include "server/checkpoints/relocation.h"
#include "server/checkpoints/restoring.h"

namespace lossd::server {
namespace {

// For a change that stands, but whose checkpoint could not be saved.
Violation NotLasting(const std::string& change, const Error& cause) {
  Violation failure = cause.violations[0];
  failure.message = change + ", but a restart would undo that: " + failure.message;
  return failure;
}

}  // namespace

JobCheckpoints::Precedence JobCheckpoints::PrecedenceAtStart() const {
  const Result<Checkpoint> newest = folder_.Find("");
  if (!newest.ok()) return {};
  const Result<Manifest> manifest = ReadManifest(folder_.PathOf(*newest));
  if (!manifest.ok()) return {};
  const auto is_there = [&](const std::string& name) { return pools_.FindDevice(name, "").ok(); };
  const auto can_stay = [&](const Manifest::Entry& entry) {
    return std::ranges::any_of(entry.devices, is_there);
  };
  std::error_code ignored;
  return {.is_original = manifest->setting.job.empty() || manifest->setting.job == job_->name(),
          .has_its_devices = std::ranges::all_of(manifest->residents, can_stay),
          .saved = last_write_time(folder_.PathOf(*newest) / kManifestFile, ignored)};
}

Status JobCheckpoints::Start() {
  folder_.ClearUnfinished();
  LOSSD_ASSIGN_OR_RETURN(const std::vector<Checkpoint> all, folder_.List());
  if (all.empty()) return Ok{};
  LOSSD_RETURN_IF_ERROR(RestoreFrom(all.back(), {}, {}));
  saved_ = all.back();
  saved_changes_ = job_->store().changes();
  return Ok{};
}

Result<Checkpoint> JobCheckpoints::Save(const std::string& name, const SaveOptions& options) {
  LOSSD_RETURN_IF_ERROR(job_->CheckNotSuspended());
  int64_t changes = 0;
  bool has_any = false;
  const auto write = [&](const Path& path, int64_t number) -> Status {
    LOSSD_ASSIGN_OR_RETURN(Still still, job_->trainer().HoldStill(options.moment, options.waiting));
    changes = still.changes;
    has_any = !still.tensors.empty();
    return WriteSnapshot(std::move(still), {job_->name(), number, LayoutOf(pools_)}, path,
                         options.writing);
  };
  LOSSD_ASSIGN_OR_RETURN(Checkpoint saved, folder_.Add(name.empty() ? kAutomatic : name, write));
  saved_ = saved;
  saved_changes_ = changes;
  saved_any_resident_ = has_any;
  spdlog::info("job {}: saved checkpoint {}, {}", job_->name(), saved.folder,
               FormatBytes(saved.size_bytes));
  return saved;
}

Status JobCheckpoints::SaveIfNeeded(const SaveOptions& options) {
  if (NeedsSave()) LOSSD_RETURN_IF_ERROR(Save(kAutomatic, options));
  return Ok{};
}

bool JobCheckpoints::HasNamedResidents() const {
  return std::ranges::any_of(job_->store().Own(), &StoredTensor::BelongsInCheckpoints);
}

// Someone may have moved the last one away, or put another after it.
bool JobCheckpoints::NeedsSave() const {
  if (!job_->CheckNotSuspended().ok()) return false;
  const Result<Checkpoint> newest = folder_.Find("");
  if (!HasNamedResidents()) return saved_any_resident_ && newest.ok();
  const bool is_there = saved_ && newest.ok() && newest->folder == saved_->folder &&
                        newest->size_bytes == saved_->size_bytes;
  return !is_there || job_->store().changes() != saved_changes_;
}

Status JobCheckpoints::RestoreFrom(const Checkpoint& checkpoint, const Authority& authority,
                                   const Cancellation& cancellation) {
  const Result<Snapshot> snapshot = ReadSnapshot(folder_.PathOf(checkpoint));
  if (!snapshot.ok()) {
    if (saved_ && saved_->folder == checkpoint.folder) saved_.reset();
    return snapshot.error();
  }
  LOSSD_RETURN_IF_ERROR(Restore(*snapshot, pools_, *job_, authority, cancellation));
  saved_any_resident_ |= !snapshot->manifest.residents.empty();
  spdlog::info("job {}: restored checkpoint {}", job_->name(), checkpoint.folder);
  return Ok{};
}

// A start restores the newest, so after a crash that must not be what was rolled back.
Result<Checkpoint> JobCheckpoints::RollBack(const std::string& name, const Authority& authority,
                                            const Cancellation& cancellation) {
  LOSSD_ASSIGN_OR_RETURN(Checkpoint restored, folder_.Find(name));
  LOSSD_RETURN_IF_ERROR(RestoreFrom(restored, authority, cancellation));
  const Result<Checkpoint> newest = folder_.Find("");
  if (newest.ok() && newest->folder == restored.folder) return restored;
  // Not as an automatic one, which would push out those that hold the latest training.
  const Result<Checkpoint> saved = Save("restored", {});
  if (saved.ok()) return restored;
  return NotLasting("it was restored", saved.error());
}

Status JobCheckpoints::Discard(const std::string& name) {
  if (name.empty()) return CheckCheckpointName(name);
  LOSSD_ASSIGN_OR_RETURN(const Checkpoint found, folder_.Find(name));
  LOSSD_RETURN_IF_ERROR(folder_.Remove(found));
  spdlog::info("job {}: discarded checkpoint {}", job_->name(), found.folder);
  return Ok{};
}

// An empty checkpoint keeps a start from restoring the others.
Status JobCheckpoints::DeleteJob(const Authority& authority) {
  LOSSD_RETURN_IF_ERROR(job_->Clear(authority));
  if (!folder_.Find("").ok()) {
    saved_any_resident_ = false;
    return Ok{};
  }
  const Result<Checkpoint> saved = Save("deleted", {});
  if (saved.ok()) return Ok{};
  return NotLasting("it was deleted", saved.error());
}

}  // namespace lossd::server
