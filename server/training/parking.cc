#include "server/training/parking.h"

#include <spdlog/spdlog.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <mutex>

#include "common/text.h"

namespace lossd::server {
namespace {

// Room for the sum, or until then for the next rank's gradient; for a workspace; and for the state,
// if that is yet to be made.
bool LeavesRoom(const Buffer& gradient, const StoredTensor& parameter) {
  const int64_t size = gradient.size();
  const int64_t state = parameter.optimizer.steps == 0 ? 2 * size : 0;
  const MemoryBudget::Usage usage = gradient.device->memory().usage();
  return usage.limit - usage.resident - size >=
         size + std::min<int64_t>(size / 2, 64 << 20) + state;
}

// The file has no name, and goes with the mapping. There is no owner if it cannot be written.
SharedBytes WriteAside(const BufferPtr& buffer) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  if (file == nullptr) return {};
  const Status written = ReadPieces({buffer}, [&](ByteSpan piece) -> Status {
    if (std::fwrite(piece.data(), piece.size(), 1, file.get()) == 1) return Ok{};
    return DiskFailure("write", "a temporary file", errno);
  });
  if (!written.ok() || std::fflush(file.get()) != 0) return {};
  const auto size = static_cast<size_t>(buffer->size());
  void* const mapped = mmap(nullptr, size, PROT_READ, MAP_SHARED, fileno(file.get()), 0);
  if (mapped == MAP_FAILED) return {};
  return {{static_cast<const std::byte*>(mapped), size},
          {mapped, [size](void* start) { munmap(start, size); }}};
}

}  // namespace

void ParkIfCrowded(Gradient& gradient, const StoredTensor& parameter) {
  constexpr int64_t kLeastBytes = 1 << 20;
  const BufferPtr values = gradient.values;
  if (values->size() >= kLeastBytes && !LeavesRoom(*values, parameter))
    gradient.parked = WriteAside(values);
  if (gradient.parked.owner == nullptr)
    return values->reservation.MarkResident();  // For the next rank to see.
  gradient.values = nullptr;
  static std::once_flag warned;
  std::call_once(warned, [&] {
    spdlog::warn(
        "{} has no room for every rank's gradient of {}, so some wait in /tmp, which is slower",
        values->device->name(), Quote(parameter.info.name));
  });
}

}  // namespace lossd::server
