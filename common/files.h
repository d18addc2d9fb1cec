#ifndef LOSSD_COMMON_FILES_H_
#define LOSSD_COMMON_FILES_H_

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "lossd/error.h"

namespace lossd {

using ByteSpan = std::span<const std::byte>;

struct SharedBytes {
  ByteSpan bytes;
  std::shared_ptr<const void> owner;
};

// Maps a file for reading.
Result<SharedBytes> MapFile(const std::string& path);

// A file that replaces the one at `path` whole, at Commit, or not at all.
class FileWriter {
 public:
  explicit FileWriter(std::string path);
  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;
  ~FileWriter();

  Status Append(ByteSpan bytes);
  // Syncs the file, but not its folder.
  Status Commit();

 private:
  const std::string path_;
  const std::string partial_;
  const int file_;
  int failure_;  // The first errno, after which nothing is written.
};

// DISK_FULL or DISK_FAILED, for an errno: "cannot `verb` `path`".
Violation DiskFailure(const std::string& verb, const std::string& path, int code);

// Writes `pieces` end to end. The file at `path` is replaced whole, or left as it was.
Status WriteFile(const std::string& path, const std::vector<ByteSpan>& pieces);

}  // namespace lossd

#endif  // LOSSD_COMMON_FILES_H_
