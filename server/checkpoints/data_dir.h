#ifndef LOSSD_SERVER_CHECKPOINTS_DATA_DIR_H_
#define LOSSD_SERVER_CHECKPOINTS_DATA_DIR_H_

#include <filesystem>
#include <memory>
#include <mutex>
#include <vector>

#include "common/descriptor.h"
#include "lossd/error.h"

namespace lossd::server {

using Path = std::filesystem::path;

// The folder of --data_dir, which one process has at a time. The default job's checkpoints are in
// it, and each other job's are in a folder "job-NAME" there. Thread-safe.
class DataDir {
 public:
  static Result<std::unique_ptr<DataDir>> Open(const Path& path);

  const Path& path() const { return path_; }

  // Makes and locks it, unless that has been done and nobody has removed it since.
  Status Claim();

  // Those that have a folder, the default one first.
  Result<std::vector<std::string>> JobNames() const;
  // Relative to path().
  static Path FolderOf(const std::string& job);

  // The GPUs that the servers of this folder have had.
  std::vector<std::string> KnownGpus() const;
  void SetKnownGpus(const std::vector<std::string>& names);

 private:
  explicit DataDir(Path path) : path_(std::move(path)) {}

  const Path path_;
  std::mutex mutex_;
  Descriptor lock_;
};

// In the order of their names. None if the folder does not exist.
Result<std::vector<Path>> EntriesOf(const Path& folder);

// Makes a folder that only its owner can enter, unless it exists.
Status MakePrivateFolder(const Path& path);
Status SyncFolder(const Path& path);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_DATA_DIR_H_
