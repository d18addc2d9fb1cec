#include "common/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/macros.h"

namespace lossd {
namespace {

Violation FileError(const std::string& verb, const std::string& path, int code) {
  return {.reason = reason::kInvalidValue,
          .message = absl::StrCat("cannot ", verb, " ", path, ": ",
                                  std::generic_category().message(code), ".")};
}

}  // namespace

Result<SharedBytes> MapFile(const std::string& path) {
  const int file =
      open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // Else a FIFO would block.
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

Status ReadMapped(ByteSpan bytes, absl::FunctionRef<Status(ByteSpan)> take) {
  constexpr size_t kPiece = 4 << 20;
  const auto page = static_cast<size_t>(getpagesize());
  while (!bytes.empty()) {
    const ByteSpan piece = bytes.first(std::min(kPiece, bytes.size()));
    LOSSD_RETURN_IF_ERROR(take(piece));
    const size_t before = reinterpret_cast<uintptr_t>(piece.data()) % page;
    madvise(const_cast<std::byte*>(piece.data() - before), (before + piece.size()) / page * page,
            MADV_DONTNEED);
    bytes = bytes.subspan(piece.size());
  }
  return Ok{};
}

std::pair<std::string, std::optional<std::string>> SplitKey(const std::string& word) {
  std::error_code ignored;
  if (std::filesystem::exists(word, ignored)) return {word, std::nullopt};
  for (size_t end = word.size(); end-- > 1;) {
    if (word[end] == ':' && std::filesystem::exists(word.substr(0, end), ignored))
      return {word.substr(0, end), word.substr(end + 1)};
  }
  return {word, std::nullopt};
}

Violation DiskFailure(const std::string& verb, const std::string& path, int code) {
  const bool is_full = code == ENOSPC || code == EDQUOT || code == EFBIG;
  Violation failure = FileError(verb, path, code);
  failure.reason = is_full ? reason::kDiskFull : reason::kDiskFailed;
  failure.fix = is_full ? "make room on that disk. What it held before is unchanged."
                        : "check that the folder exists, and that this process may write there.";
  return failure;
}

FileWriter::FileWriter(std::string path, Readers readers)
    : path_(std::move(path)),
      partial_(absl::StrCat(path_, ".", getpid(), ".partial")),
      file_(open(partial_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC,
                 readers == Readers::kOwner ? 0600 : 0666)),
      failure_(file_ < 0 ? errno : 0) {}

FileWriter::~FileWriter() {
  if (file_ < 0) return;
  close(file_);
  unlink(partial_.c_str());
}

Status FileWriter::Append(ByteSpan bytes) {
  while (failure_ == 0 && !bytes.empty()) {
    const ssize_t written = write(file_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) failure_ = errno;
    if (written > 0) bytes = bytes.subspan(written);
  }
  return failure_ == 0 ? Status(Ok{}) : DiskFailure("write", path_, failure_);
}

Status FileWriter::Commit() {
  if (failure_ == 0 && (fsync(file_) != 0 || std::rename(partial_.c_str(), path_.c_str()) != 0))
    failure_ = errno;
  return failure_ == 0 ? Status(Ok{}) : DiskFailure("write", path_, failure_);
}

Status WriteFile(const std::string& path, const std::vector<ByteSpan>& pieces, Readers readers) {
  FileWriter file(path, readers);
  for (const ByteSpan piece : pieces) LOSSD_RETURN_IF_ERROR(file.Append(piece));
  return file.Commit();
}

}  // namespace lossd
