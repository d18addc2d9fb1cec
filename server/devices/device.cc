#include "server/devices/device.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "kernels/host_kernels.h"

namespace lossd::server {

Device::Device(std::string name, int64_t memory_limit)
    : name_(std::move(name)),
      memory_(std::make_shared<MemoryBudget>(name_, memory_limit)),
      active_calls_(std::make_shared<std::atomic<int64_t>>(0)) {}

std::shared_ptr<void> Device::CountCall() {
  ++*active_calls_;
  return {nullptr, [calls = active_calls_](void*) { --*calls; }};
}

Result<BufferPtr> Device::Allocate(Reservation reservation, std::shared_ptr<void> memory) {
  if (memory == nullptr) memory = AllocateBytes(reservation.bytes());
  if (memory == nullptr) {
    LOSSD_RETURN_IF_ERROR(Health());
    return Violation{
        .reason = reason::kOutOfMemory,
        .message =
            absl::StrCat(name_, " could not allocate ", FormatBytes(reservation.bytes()), "."),
        .fix = "send less at once, and set the server's --memory_limit to what the device has."};
  }
  return std::make_shared<Buffer>(Buffer{this, std::move(reservation), std::move(memory)});
}

Result<BufferPtr> Device::ReserveAndAllocate(int64_t bytes) {
  LOSSD_ASSIGN_OR_RETURN(Reservation reservation, memory_->Reserve(bytes));
  return Allocate(std::move(reservation));
}

Result<BufferPtr> Device::AllocateToStay(int64_t bytes) {
  LOSSD_RETURN_IF_ERROR(memory_->CheckPromises(bytes));
  return ReserveAndAllocate(bytes);
}

Status Device::Copy(const BufferRange& from, const Buffer& to, int64_t offset) {
  return ReadPieces(from, [&](ByteSpan piece) {
    return Upload(piece, to, std::exchange(offset, offset + std::ssize(piece)));
  });
}

Result<BufferPtr> Device::Bring(const BufferPtr& from) {
  if (from->device == this) return from;
  LOSSD_ASSIGN_OR_RETURN(BufferPtr copy, ReserveAndAllocate(from->size()));
  LOSSD_RETURN_IF_ERROR(Copy({from}, *copy, 0));
  return copy;
}

Status ReadPieces(const BufferRange& range, absl::FunctionRef<Status(ByteSpan)> take) {
  constexpr int64_t kPiece = 4 << 20;
  for (int64_t done = 0; done < range.size; done += kPiece) {
    LOSSD_ASSIGN_OR_RETURN(const SharedBytes piece,
                           range.buffer->device->Download(range.buffer, range.offset + done,
                                                          std::min(kPiece, range.size - done)));
    LOSSD_RETURN_IF_ERROR(take(piece.bytes));
  }
  return Ok{};
}

int64_t LeastScratchBytes(const Kernel& kernel) {
  const auto floats = [](const auto& args) -> int64_t {
    if constexpr (requires { ScratchFloats(args); }) return ScratchFloats(args);
    return 0;
  };
  return Aligned(std::visit(floats, kernel) * int64_t{sizeof(float)});
}

Violation DeviceFailure(const std::string& device, const std::string& cause) {
  return {.reason = reason::kDeviceFailed,
          .message = absl::StrCat(device, " has failed: ", cause, "."),
          .fix = "use another device, or try again once the server has restarted."};
}

}  // namespace lossd::server
