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

// Writes `pieces` end to end. The file at `path` is replaced whole, or left as it was.
Status WriteFile(const std::string& path, const std::vector<ByteSpan>& pieces);

}  // namespace lossd

#endif  // LOSSD_COMMON_FILES_H_
