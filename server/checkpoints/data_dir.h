#ifndef LOSSD_SERVER_CHECKPOINTS_DATA_DIR_H_
#define LOSSD_SERVER_CHECKPOINTS_DATA_DIR_H_

#include <filesystem>
#include <memory>

#include "absl/functional/function_ref.h"
#include "lossd/error.h"
#include "lossd/types.h"

namespace lossd::server {

// The name of checkpoints that were given none.
inline constexpr char kAutomatic[] = "auto";

// A folder of checkpoints, each a folder "NUMBER-NAME" that appears and goes in one rename. One
// process has it at a time, and one thread.
class DataDir {
 public:
  using Path = std::filesystem::path;

  // Makes it if need be, and clears away what a crash left half done.
  static Result<std::unique_ptr<DataDir>> Open(const Path& path);
  DataDir(const DataDir&) = delete;
  DataDir& operator=(const DataDir&) = delete;
  ~DataDir();

  // Oldest first.
  Result<std::vector<Checkpoint>> List() const;
  // The newest of that name or, with none, of all.
  Result<Checkpoint> Find(const std::string& name) const;
  Path PathOf(const Checkpoint& checkpoint) const { return path_ / checkpoint.folder; }

  // `write` fills a new folder, and syncs its files. Those that the new checkpoint replaces go only
  // once it is safe on disk.
  Result<Checkpoint> Add(const std::string& name, absl::FunctionRef<Status(const Path&)> write);
  // Every one of that name.
  Status Remove(const std::string& name);

 private:
  DataDir(Path path, int lock) : path_(std::move(path)), lock_(lock) {}

  Status RemoveOldest(const std::string& name, int keep);
  void ClearUnfinished() const;

  const Path path_;
  const int lock_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_DATA_DIR_H_
