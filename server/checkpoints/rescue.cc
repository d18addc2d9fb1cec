#include "server/checkpoints/rescue.h"

#include <pwd.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/checkpoints/job_checkpoints.h"

namespace lossd::server {
namespace {

constexpr char kMarker[] = ".lossd-rescue";
constexpr int kRescuesKept = 2;

Path FromEnvironment(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

bool HasTrainedWeights(const JobPtr& job) {
  return std::ranges::any_of(job->store().Own(), [](const StoredPtr& stored) {
    return stored->trained && stored->BelongsInCheckpoints();
  });
}

void RemoveOlderRescues(const Path& home) {
  Result<std::vector<Path>> rescues = EntriesOf(home);
  if (!rescues.ok()) return;
  std::error_code ignored;
  std::erase_if(*rescues, [&](const Path& folder) { return !exists(folder / kMarker, ignored); });
  for (int i = 0; i + kRescuesKept < std::ssize(*rescues); ++i) {
    spdlog::warn("removing the older rescue {}", (*rescues)[i].string());
    remove_all((*rescues)[i], ignored);
  }
}

Status SaveIn(const Path& folder, const Pools& pools, const std::vector<JobPtr>& trained) {
  LOSSD_ASSIGN_OR_RETURN(const std::unique_ptr<DataDir> data_dir, DataDir::Open(folder));
  Error error;
  std::vector<std::string> names;
  // By now, a step that has not ended is behind a slow call, or on a device that hangs.
  const std::stop_source no_wait;
  no_wait.request_stop();
  for (const JobPtr& job : trained) {
    const Result<Checkpoint> saved =
        JobCheckpoints(pools, *data_dir, job).Save("rescued", {.waiting = {no_wait.get_token()}});
    if (saved.ok()) {
      names.push_back(job->name());
    } else {
      error.violations.push_back(saved.error().violations[0]);
      error.violations.back().message.insert(0,
                                             "the job " + Quote(job->name()) + " was not saved: ");
    }
  }
  if (names.empty()) {
    if (std::error_code ignored; !exists(folder / kMarker, ignored)) remove_all(folder, ignored);
    return error;
  }
  spdlog::warn("the trained weights of {} {} are saved. To go on from them, pass --data_dir={}",
               names.size() == 1 ? "the job" : "the jobs", JoinQuoted(names), folder.string());
  LOSSD_RETURN_IF_ERROR(WriteFile(folder / kMarker, {}, Readers::kOwner));
  if (!error.violations.empty()) return error;
  return Ok{};
}

}  // namespace

Result<Path> RescueHome() {
  if (const Path state = FromEnvironment("XDG_STATE_HOME"); state.is_absolute())
    return state / "lossd";
  // A service manager may set no HOME.
  const passwd* const user = getpwuid(geteuid());  // NOLINT(concurrency-mt-unsafe)
  for (const Path& home : {FromEnvironment("HOME"), Path(user == nullptr ? "" : user->pw_dir)}) {
    if (home.is_absolute()) return home / ".local/state/lossd";
  }
  return Violation{.reason = reason::kInvalidOption,
                   .arguments = {"data_dir"},
                   .message =
                       "this user has no home and no XDG_STATE_HOME, so a stop has nowhere to "
                       "save trained weights.",
                   .fix = "pass --data_dir=FOLDER, or --data_dir=none to keep nothing."};
}

Status Rescue(const Pools& pools, Jobs& jobs) {
  std::vector<JobPtr> trained = jobs.All();
  std::erase_if(trained, std::not_fn(HasTrainedWeights));
  if (trained.empty()) return Ok{};
  LOSSD_ASSIGN_OR_RETURN(const Path home, RescueHome());
  LOSSD_RETURN_IF_ERROR(MakePrivateFolder(home));
  // A slow stop rescues twice, and must not push out an earlier server's for that.
  static const std::string kTime =
      absl::FormatTime("%Y%m%d-%H%M%E3S", absl::Now(), absl::UTCTimeZone());
  LOSSD_RETURN_IF_ERROR(
      SaveIn(home / absl::StrCat("rescue-", kTime, "-", getpid()), pools, trained));
  RemoveOlderRescues(home);
  return Ok{};
}

void AdoptRescue(const Path& data_dir) {
  std::error_code ignored;
  remove(data_dir / kMarker, ignored);
}

}  // namespace lossd::server
