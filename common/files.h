#ifndef LOSSD_COMMON_FILES_H_
#define LOSSD_COMMON_FILES_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lossd/error.h"

namespace lossd {

using ByteSpan = std::span<const std::byte>;

struct SharedBytes {
  ByteSpan bytes;
  std::shared_ptr<const void> owner;
};

// Maps a file for reading.
Result<SharedBytes> MapFile(const std::string& path);

// Calls take(piece) for bytes of a mapped file, in order. Their pages then leave this process's
// memory, so that reading a large file does not hold it whole.
Status ReadMapped(ByteSpan bytes, absl::FunctionRef<Status(ByteSpan)> take);

// Splits "PATH:KEY". Both may hold colons, so the longest path that exists wins.
std::pair<std::string, std::optional<std::string>> SplitKey(const std::string& word);

enum class Readers : uint8_t { kAsUsual, kOwner };

// A file that replaces the one at `path` whole, at Commit, or not at all.
class FileWriter {
 public:
  explicit FileWriter(std::string path, Readers readers = Readers::kAsUsual);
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
Status WriteFile(const std::string& path, const std::vector<ByteSpan>& pieces,
                 Readers readers = Readers::kAsUsual);

}  // namespace lossd

#endif  // LOSSD_COMMON_FILES_H_
