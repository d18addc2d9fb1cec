#include "server/engine/shared_tensors.h"

#include <algorithm>

#include "common/macros.h"

namespace lossd::server {
namespace {

// So that a client which keeps each step's loss does not keep its region too.
constexpr int64_t kLeastSharedBytes = 64 << 10;

bool IsShared(const CheckedArgument& argument) {
  return argument.tensor && argument.tensor->shared != nullptr;
}

bool CanStay(const Device& device, DType dtype, const std::byte* address) {
  return device.UsesHostMemory() && IsFloat(dtype) &&
         reinterpret_cast<uintptr_t>(address) % kDeviceAlignment == 0;
}

}  // namespace

void PlaceResults(const Mapping& region, std::vector<AdmittedCall>& calls) {
  int64_t offset = 0;
  for (AdmittedCall& call : calls) {
    for (const ResultSpec& result : call.plan.results) {
      std::optional<SharedResult>& place = call.shared_results.emplace_back();
      const int64_t bytes = result.bytes();
      if (!call.Sends(result) || result.is_shard || bytes < kLeastSharedBytes ||
          bytes > std::ssize(region.bytes) - offset)
        continue;
      place = {offset, {region.owner, &region.bytes[offset]}};
      offset += Aligned(bytes);
    }
  }
}

std::shared_ptr<void> InPlace(const AdmittedCall& call, const CheckedArgument& argument) {
  if (!IsShared(argument) || !CanStay(call.home(), argument.dtype, argument.tensor->bytes.data()))
    return nullptr;
  return {argument.tensor->shared, const_cast<std::byte*>(argument.tensor->bytes.data())};
}

std::shared_ptr<void> InPlace(const AdmittedCall& call, size_t result) {
  const std::optional<SharedResult>& place = call.shared_results[result];
  if (!place || !CanStay(call.home(), call.plan.results[result].dtype, place->memory.get()))
    return nullptr;
  return place->memory;
}

Status CopySharedArguments(const AdmittedCall& call) {
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const CheckedArgument& argument = call.arguments[i];
    if (IsShared(argument) && InPlace(call, argument) == nullptr)
      LOSSD_RETURN_IF_ERROR(call.inputs[i].Upload(argument.tensor->bytes, 0));
  }
  return Ok{};
}

Status CopySharedResults(const AdmittedCall& call) {
  for (size_t result = 0; result < call.results.size(); ++result) {
    if (!call.shared_results[result] || InPlace(call, result) != nullptr) continue;
    std::byte* to = call.shared_results[result]->memory.get();
    LOSSD_RETURN_IF_ERROR(ReadPieces({call.results[result]}, [&](ByteSpan piece) -> Status {
      to = std::ranges::copy(piece, to).out;
      return Ok{};
    }));
  }
  return Ok{};
}

}  // namespace lossd::server
