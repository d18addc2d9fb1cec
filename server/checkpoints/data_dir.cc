#include "server/checkpoints/data_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/files.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::server {
namespace {

namespace fs = std::filesystem;

constexpr char kLockFile[] = ".lossd-lock";
constexpr char kUnfinished[] = ".lossd-unfinished";
constexpr size_t kDigits = 10;
constexpr size_t kMaxNameBytes = 100;
constexpr int kAutomaticKept = 2;

bool IsName(const std::string& name) {
  const auto is_allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  return !name.empty() && name.size() <= kMaxNameBytes && std::ranges::all_of(name, is_allowed);
}

Status CheckName(const std::string& name) {
  if (IsName(name)) return Ok{};
  return Violation{.reason = reason::kInvalidValue,
                   .arguments = {"name"},
                   .message = Quote(name) + " cannot be the name of a checkpoint.",
                   .actual = Clip(name),
                   .fix = "use 1 to 100 letters, digits, '.', '_' and '-'."};
}

// 0 for a folder that is no checkpoint's.
int64_t NumberOf(const std::string& folder) {
  int64_t number = 0;
  const bool fits = folder.size() > kDigits && folder[kDigits] == '-' &&
                    IsName(folder.substr(kDigits + 1)) && absl::ascii_isdigit(folder[0]) &&
                    absl::SimpleAtoi(folder.substr(0, kDigits), &number);
  return fits ? number : 0;
}

Result<std::vector<fs::path>> EntriesOf(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator next(folder, error); !error && next != fs::directory_iterator();
       next.increment(error)) {
    entries.push_back(next->path());
  }
  if (error) return DiskFailure("list", folder, error.value());
  std::ranges::sort(entries);
  return entries;
}

int64_t BytesIn(const fs::path& folder) {
  int64_t bytes = 0;
  const Result<std::vector<fs::path>> files = EntriesOf(folder);
  for (const fs::path& file : files.ok() ? *files : std::vector<fs::path>{}) {
    std::error_code error;
    const uintmax_t size = fs::file_size(file, error);
    if (!error) bytes += static_cast<int64_t>(size);
  }
  return bytes;
}

Status SyncFolder(const fs::path& path) {
  const int folder = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return DiskFailure("sync", path, errno);
  const absl::Cleanup closer = [folder] { close(folder); };
  if (fsync(folder) != 0) return DiskFailure("sync", path, errno);
  return Ok{};
}

Status Rename(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) return DiskFailure("rename", from, errno);
  return SyncFolder(to.parent_path());
}

}  // namespace

Result<std::unique_ptr<DataDir>> DataDir::Open(const Path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) return DiskFailure("make --data_dir", path, error.value());
  LOSSD_RETURN_IF_ERROR(SyncFolder(path / ".."));
  const int lock = open((path / kLockFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock < 0) return DiskFailure("write in --data_dir", path, errno);
  std::unique_ptr<DataDir> opened(new DataDir(path, lock));
  if (flock(lock, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return DiskFailure("lock --data_dir", path, errno);
    return Violation{.reason = reason::kInvalidOption,
                     .arguments = {"data_dir"},
                     .message = "another lossd is using --data_dir " + path.string() + ".",
                     .fix = "give each server a folder of its own."};
  }
  opened->ClearUnfinished();
  return opened;
}

DataDir::~DataDir() { close(lock_); }

void DataDir::ClearUnfinished() const {
  std::error_code ignored;  // If it stays, the next use of its name fails.
  fs::remove_all(path_ / kUnfinished, ignored);
}

Result<std::vector<Checkpoint>> DataDir::List() const {
  LOSSD_ASSIGN_OR_RETURN(const std::vector<fs::path> entries, EntriesOf(path_));
  std::vector<Checkpoint> checkpoints;
  for (const fs::path& entry : entries) {
    const std::string folder = entry.filename();
    if (NumberOf(folder) > 0)
      checkpoints.push_back({folder.substr(kDigits + 1), folder, BytesIn(entry)});
  }
  return checkpoints;
}

Result<Checkpoint> DataDir::Find(const std::string& name) const {
  if (!name.empty()) LOSSD_RETURN_IF_ERROR(CheckName(name));
  LOSSD_ASSIGN_OR_RETURN(const std::vector<Checkpoint> checkpoints, List());
  std::vector<std::string> names;
  for (auto next = checkpoints.rbegin(); next != checkpoints.rend(); ++next) {
    if (name.empty() || next->name == name) return *next;
    names.push_back(next->name);
  }
  return Violation{
      .reason = reason::kCheckpointNotFound,
      .arguments = {"name"},
      .message = "there is no checkpoint" + (name.empty() ? "" : " " + Quote(name)) + ".",
      .actual = name,
      .fix = names.empty() ? "save one first." : SuggestName(name, names)};
}

Result<Checkpoint> DataDir::Add(const std::string& name,
                                absl::FunctionRef<Status(const Path&)> write) {
  LOSSD_RETURN_IF_ERROR(CheckName(name));
  LOSSD_ASSIGN_OR_RETURN(const std::vector<Checkpoint> before, List());
  const std::string folder = absl::StrFormat(
      "%0*d-%s", kDigits, before.empty() ? 1 : NumberOf(before.back().folder) + 1, name);
  const Path unfinished = path_ / kUnfinished;
  const absl::Cleanup cleaner = [this] { ClearUnfinished(); };
  if (mkdir(unfinished.c_str(), 0777) != 0) return DiskFailure("make", unfinished, errno);
  LOSSD_RETURN_IF_ERROR(write(unfinished));
  LOSSD_RETURN_IF_ERROR(SyncFolder(unfinished));
  LOSSD_RETURN_IF_ERROR(Rename(unfinished, path_ / folder));
  LOSSD_RETURN_IF_ERROR(RemoveOldest(name, name == kAutomatic ? kAutomaticKept : 1));
  return Checkpoint{name, folder, BytesIn(path_ / folder)};
}

Status DataDir::Remove(const std::string& name) {
  LOSSD_RETURN_IF_ERROR(CheckName(name));
  LOSSD_RETURN_IF_ERROR(Find(name));
  return RemoveOldest(name, 0);
}

Status DataDir::RemoveOldest(const std::string& name, int keep) {
  LOSSD_ASSIGN_OR_RETURN(std::vector<Checkpoint> named, List());
  std::erase_if(named, [&](const Checkpoint& checkpoint) { return checkpoint.name != name; });
  for (int i = 0; i + keep < std::ssize(named); ++i) {
    LOSSD_RETURN_IF_ERROR(Rename(PathOf(named[i]), path_ / kUnfinished));
    ClearUnfinished();
  }
  return Ok{};
}

}  // namespace lossd::server
