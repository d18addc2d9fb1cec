#include "common/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace lossd {
namespace {

Violation FileError(const char* verb, const std::string& path, int code) {
  return {.reason = reason::kInvalidValue,
          .message = absl::StrCat("cannot ", verb, " ", path, ": ",
                                  std::generic_category().message(code), ".")};
}

bool WriteAll(int file, const std::vector<ByteSpan>& pieces) {
  for (ByteSpan rest : pieces) {
    while (!rest.empty()) {
      const ssize_t written = write(file, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) rest = rest.subspan(written);
    }
  }
  return fsync(file) == 0;
}

}  // namespace

Result<SharedBytes> MapFile(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return FileError("read", path, errno);
  const absl::Cleanup closer = [file] { close(file); };
  struct stat info = {};
  if (fstat(file, &info) != 0) return FileError("read", path, errno);
  if (!S_ISREG(info.st_mode))
    return FileError("read", path, S_ISDIR(info.st_mode) ? EISDIR : ESPIPE);
  const auto size = static_cast<size_t>(info.st_size);
  if (size == 0) return SharedBytes{};
  void* const address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (address == MAP_FAILED) return FileError("read", path, errno);
  return SharedBytes{{static_cast<const std::byte*>(address), size},
                     std::shared_ptr<void>(address, [size](void* start) { munmap(start, size); })};
}

Status WriteFile(const std::string& path, const std::vector<ByteSpan>& pieces) {
  const std::string partial = absl::StrCat(path, ".", getpid(), ".partial");
  const int file = open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (file < 0) return FileError("write", path, errno);
  const absl::Cleanup closer = [file] { close(file); };
  if (WriteAll(file, pieces) && std::rename(partial.c_str(), path.c_str()) == 0) return Ok{};
  const int code = errno;
  unlink(partial.c_str());
  return FileError("write", path, code);
}

}  // namespace lossd
