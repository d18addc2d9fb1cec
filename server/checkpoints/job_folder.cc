#include "server/checkpoints/job_folder.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/files.h"
#include "common/macros.h"
#include "common/names.h"
#include "common/text.h"
#include "server/checkpoints/snapshot.h"

namespace lossd::server {
namespace {

constexpr char kUnfinished[] = ".lossd-unfinished";
constexpr size_t kLeastDigits = 10;
constexpr size_t kMostDigits = 18;
constexpr int kAutomaticKept = 2;

// 0 for a folder that is no checkpoint's.
int64_t NumberOf(const Path& path) {
  const std::string folder = path.filename();
  const size_t digits = folder.find_first_not_of("0123456789");
  int64_t number = 0;
  const bool fits = digits >= kLeastDigits && digits <= kMostDigits && folder[digits] == '-' &&
                    IsPlainName(folder.substr(digits + 1)) &&
                    absl::SimpleAtoi(folder.substr(0, digits), &number);
  return fits ? number : 0;
}

// Nothing if it has none of a checkpoint's files, as an archive or an empty folder has not.
std::optional<int64_t> BytesIn(const Path& folder) {
  std::optional<int64_t> bytes;
  for (const char* file : {kManifestFile, kChecksumFile, kResidentsFile, kStateFile}) {
    std::error_code error;
    const auto size = static_cast<int64_t>(file_size(folder / file, error));
    // One that cannot be read must not be passed over for an older one.
    if (!error || error.value() == EACCES) bytes = bytes.value_or(0) + (error ? 0 : size);
  }
  return bytes;
}

// A time stamp, as on a backup, looks like a number too, but starts with no 0.
bool IsStamped(const Path& folder) {
  if (folder.filename().string().starts_with('0')) return false;
  if (std::error_code error; !exists(folder / kChecksumFile, error)) return !error;
  const Result<Manifest> manifest = ReadManifest(folder);
  const int64_t number = manifest.ok() ? manifest->setting.number : 0;
  return number != 0 && number != NumberOf(folder);
}

Status Rename(const Path& from, const Path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) return DiskFailure("rename", from, errno);
  return SyncFolder(to.parent_path());
}

}  // namespace

void JobFolder::ClearUnfinished() const {
  const Result<std::vector<Path>> entries = EntriesOf(path_);
  for (const Path& entry : entries.ok() ? *entries : std::vector<Path>{}) {
    std::error_code ignored;
    if (entry.filename().string().starts_with(kUnfinished)) remove_all(entry, ignored);
  }
}

Status JobFolder::MakeOwnFolder() const {
  LOSSD_RETURN_IF_ERROR(data_dir_.Claim());
  std::error_code ignored;
  if (exists(symlink_status(path_, ignored)) && !is_directory(path_, ignored)) {
    const Path aside = absl::StrFormat("%s~%d", path_.string(), absl::ToUnixMicros(absl::Now()));
    LOSSD_RETURN_IF_ERROR(Rename(path_, aside));
    spdlog::warn("{} was in the way of a job's folder, and is now {}", path_.string(),
                 aside.string());
  }
  return MakePrivateFolder(path_);
}

// Under a name of its own, so that one which could not be cleared is not in the way.
Result<Path> JobFolder::MakeUnfinished() const {
  std::string path = path_ / (std::string(kUnfinished) + "-XXXXXX");
  if (mkdtemp(path.data()) == nullptr) return DiskFailure("write in", path_, errno);
  return Path(path);
}

Result<std::vector<Checkpoint>> JobFolder::List() const {
  LOSSD_ASSIGN_OR_RETURN(const std::vector<Path> entries, EntriesOf(path_));
  std::vector<Checkpoint> checkpoints;
  for (const Path& entry : entries) {
    const std::string folder = entry.filename();
    const std::optional<int64_t> bytes =
        NumberOf(entry) > 0 && !IsStamped(entry) ? BytesIn(entry) : std::nullopt;
    if (bytes)
      checkpoints.push_back({folder.substr(folder.find('-') + 1), relative_ / folder, *bytes});
  }
  // A copy, such as NUMBER-best.bak, comes before its original.
  std::ranges::stable_sort(checkpoints, {}, [](const Checkpoint& checkpoint) {
    return std::tuple(NumberOf(checkpoint.folder), -std::ssize(checkpoint.name));
  });
  return checkpoints;
}

Result<Checkpoint> JobFolder::Find(const std::string& name_or_folder) const {
  LOSSD_ASSIGN_OR_RETURN(const std::vector<Checkpoint> checkpoints, List());
  std::vector<std::string> names;
  for (auto next = checkpoints.rbegin(); next != checkpoints.rend(); ++next) {
    if (name_or_folder.empty() || next->name == name_or_folder) return *next;
    if (std::ranges::find(names, next->name) == names.end()) names.push_back(next->name);
  }
  const std::string_view folder = absl::StripSuffix(name_or_folder, "/");
  for (const Checkpoint& each : checkpoints) {
    if (each.folder == folder || Path(each.folder).filename() == folder) return each;
  }
  const bool is_folder = NumberOf(folder) > 0;
  if (!name_or_folder.empty() && !is_folder)
    LOSSD_RETURN_IF_ERROR(CheckCheckpointName(name_or_folder));
  return Violation{.reason = reason::kCheckpointNotFound,
                   .arguments = {"name"},
                   .message = "this job has no checkpoint" +
                              (name_or_folder.empty() ? "" : " " + Quote(name_or_folder)) + ".",
                   .actual = Clip(name_or_folder),
                   .fix = names.empty() ? "save one first." : SuggestName(name_or_folder, names)};
}

Result<Checkpoint> JobFolder::Add(const std::string& name,
                                  absl::FunctionRef<Status(const Path&, int64_t number)> write) {
  LOSSD_RETURN_IF_ERROR(CheckCheckpointName(name));
  LOSSD_RETURN_IF_ERROR(MakeOwnFolder());
  LOSSD_ASSIGN_OR_RETURN(std::vector<Checkpoint> older, List());
  int64_t number = std::max(last_number_, older.empty() ? 0 : NumberOf(older.back().folder));
  Checkpoint added = {.name = name};
  std::error_code ignored;
  do {
    added.folder = relative_ / absl::StrFormat("%0*d-%s", kLeastDigits, ++number, name);
  } while (exists(symlink_status(PathOf(added), ignored)));

  const absl::Cleanup cleaner = [this] { ClearUnfinished(); };
  LOSSD_ASSIGN_OR_RETURN(const Path unfinished, MakeUnfinished());
  LOSSD_RETURN_IF_ERROR(write(unfinished, number));
  LOSSD_RETURN_IF_ERROR(SyncFolder(unfinished));
  added.size_bytes = BytesIn(unfinished).value_or(0);
  LOSSD_RETURN_IF_ERROR(Rename(unfinished, PathOf(added)));
  last_number_ = number;

  std::erase_if(older, [&](const Checkpoint& checkpoint) { return checkpoint.name != name; });
  const int older_kept = name == kAutomatic ? kAutomaticKept - 1 : 0;
  for (int i = 0; i + older_kept < std::ssize(older); ++i) {
    if (const Status removed = Remove(older[i]); !removed.ok())
      spdlog::warn("an older checkpoint stays: {}", removed.error().violations[0].message);
  }
  return added;
}

Status JobFolder::Remove(const Checkpoint& checkpoint) {
  // Not into a new folder, which a full disk might refuse.
  const Path doomed = path_ / (kUnfinished + Path(checkpoint.folder).filename().string());
  LOSSD_RETURN_IF_ERROR(Rename(PathOf(checkpoint), doomed));
  ClearUnfinished();
  std::error_code stays_unless_empty;
  if (!relative_.empty() && !is_symlink(path_, stays_unless_empty))
    remove(path_, stays_unless_empty);
  return Ok{};
}

}  // namespace lossd::server
