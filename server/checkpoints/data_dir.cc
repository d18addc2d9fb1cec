#include "server/checkpoints/data_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <iterator>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/files.h"
#include "common/macros.h"
#include "common/names.h"
#include "server/jobs/job.h"

namespace lossd::server {
namespace {

constexpr char kLockFile[] = ".lossd-lock";  // Its text is the known GPUs.
constexpr char kJobPrefix[] = "job-";

bool IsAt(const Descriptor& file, const Path& path) {
  struct stat opened = {};
  struct stat named = {};
  return fstat(file.get(), &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace

Result<std::vector<Path>> EntriesOf(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error); !error && next != end(next);
       next.increment(error)) {
    entries.push_back(next->path());
  }
  if (error && error.value() != ENOENT && error.value() != ENOTDIR)
    return DiskFailure("list", folder, error.value());
  std::ranges::sort(entries);
  return entries;
}

Status MakePrivateFolder(const Path& path) {
  std::error_code error;
  if (is_directory(path, error)) return Ok{};
  create_directories((path / "").parent_path().parent_path(), error);
  if (mkdir(path.c_str(), 0700) != 0) return DiskFailure("make", path, errno);
  return SyncFolder(path / "..");
}

Status SyncFolder(const Path& path) {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.is_open() || fsync(folder.get()) != 0) return DiskFailure("sync", path, errno);
  return Ok{};
}

Result<std::unique_ptr<DataDir>> DataDir::Open(const Path& path) {
  std::unique_ptr<DataDir> opened(new DataDir(path));
  LOSSD_RETURN_IF_ERROR(opened->Claim());
  return opened;
}

Status DataDir::Claim() {
  const std::lock_guard guard(mutex_);
  if (IsAt(lock_, path_ / kLockFile)) return Ok{};
  if (Status made = MakePrivateFolder(path_); !made.ok()) {
    Violation failure = made.error().violations[0];
    failure.message.insert(0, "--data_dir: ");
    return failure;
  }
  Descriptor lock(open((path_ / kLockFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!lock.is_open()) return DiskFailure("write in --data_dir", path_, errno);
  if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) {
    lock_ = std::move(lock);
    return Ok{};
  }
  if (errno != EWOULDBLOCK) return DiskFailure("lock --data_dir", path_, errno);
  return Violation{.reason = reason::kInvalidOption,
                   .arguments = {"data_dir"},
                   .message = "another lossd is using --data_dir " + path_.string() + ".",
                   .fix = "give each server a folder of its own."};
}

Result<std::vector<std::string>> DataDir::JobNames() const {
  LOSSD_ASSIGN_OR_RETURN(const std::vector<Path> entries, EntriesOf(path_));
  std::vector<std::string> names = {kDefaultJob};
  for (const Path& entry : entries) {
    const std::string folder = entry.filename();
    std::string_view name = folder;
    std::error_code ignored;
    if (absl::ConsumePrefix(&name, kJobPrefix) && IsPlainName(name) && name != kDefaultJob &&
        is_directory(entry, ignored))
      names.emplace_back(name);
  }
  return names;
}

Path DataDir::FolderOf(const std::string& job) {
  return job == kDefaultJob ? "" : kJobPrefix + job;
}

std::vector<std::string> DataDir::KnownGpus() const {
  std::ifstream file(path_ / kLockFile);
  std::vector<std::string> names(std::istream_iterator<std::string>(file), {});
  std::erase_if(names, [](const std::string& name) {
    return !name.starts_with("cuda:") || !IsPlainName(name.substr(name.find(':') + 1));
  });
  return names;
}

void DataDir::SetKnownGpus(const std::vector<std::string>& names) {
  const std::string text = absl::StrJoin(names, "\n");
  const std::lock_guard guard(mutex_);
  if (ftruncate(lock_.get(), 0) == 0)
    std::ignore = pwrite(lock_.get(), text.data(), text.size(), 0);
}

}  // namespace lossd::server
