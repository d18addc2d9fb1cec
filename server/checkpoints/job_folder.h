#ifndef LOSSD_SERVER_CHECKPOINTS_JOB_FOLDER_H_
#define LOSSD_SERVER_CHECKPOINTS_JOB_FOLDER_H_

#include "absl/functional/function_ref.h"
#include "lossd/types.h"
#include "server/checkpoints/data_dir.h"

namespace lossd::server {

// The name of checkpoints that were given none.
inline constexpr char kAutomatic[] = "auto";

// A job's checkpoints, each a folder "NUMBER-NAME" that appears and goes in one rename. Whatever
// else is there is left alone. One thread may change it at a time.
class JobFolder {
 public:
  JobFolder(DataDir& data_dir, const std::string& job)
      : data_dir_(data_dir),
        relative_(DataDir::FolderOf(job)),
        path_(data_dir.path() / relative_) {}

  // Oldest first.
  Result<std::vector<Checkpoint>> List() const;
  // The newest of that name, else the one in that folder. With neither given, the newest of all.
  Result<Checkpoint> Find(const std::string& name_or_folder) const;
  Path PathOf(const Checkpoint& checkpoint) const { return data_dir_.path() / checkpoint.folder; }

  // `write` fills a new folder, and syncs its files. Those that the new checkpoint replaces go only
  // once it is safe on disk.
  Result<Checkpoint> Add(const std::string& name,
                         absl::FunctionRef<Status(const Path&, int64_t number)> write);
  Status Remove(const Checkpoint& checkpoint);

  // Clears away what a crash left half done.
  void ClearUnfinished() const;

 private:
  Status MakeOwnFolder() const;
  Result<Path> MakeUnfinished() const;

  DataDir& data_dir_;
  const Path relative_;
  const Path path_;
  int64_t last_number_ = 0;  // So that one which is moved away and back keeps its place.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_JOB_FOLDER_H_
