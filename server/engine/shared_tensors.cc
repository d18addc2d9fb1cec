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

bool CanStay(const Device& device, DType dtype, const std::byte* address, const Device* gpu) {
  return (gpu == nullptr ? device.UsesHostMemory() : gpu == &device) && IsFloat(dtype) &&
         reinterpret_cast<uintptr_t>(address) % kDeviceAlignment == 0;
}

bool GoesToRegion(const CheckedCall& call, const ResultSpec& result) {
  return call.Sends(result) && !result.is_shard && result.bytes() >= kLeastSharedBytes;
}

std::shared_ptr<void> MemoryOf(const InlineTensor& shared) {
  return {shared.shared, const_cast<std::byte*>(shared.bytes.data())};
}

Status CopyArgument(const InlineTensor& tensor, const Buffer& to) {
  if (tensor.gpu == nullptr) return to.device->Upload(tensor.bytes, to, 0);
  const auto from =
      std::make_shared<Buffer>(Buffer{.device = tensor.gpu, .memory = MemoryOf(tensor)});
  return to.device->CopyFromImport({from, 0, std::ssize(tensor.bytes)}, to);
}

Status CopyResult(const BufferPtr& result, const SharedResult& place) {
  if (place.gpu != nullptr)
    return place.gpu->Copy({result}, {.device = place.gpu, .memory = place.memory}, 0);
  std::byte* to = place.memory.get();
  return ReadPieces({result}, [&](ByteSpan piece) -> Status {
    to = std::ranges::copy(piece, to).out;
    return Ok{};
  });
}

}  // namespace

int64_t RegionBytes(const std::vector<CheckedCall>& calls) {
  int64_t bytes = 0;
  for (const CheckedCall& call : calls) {
    for (const ResultSpec& result : call.plan.results) {
      if (GoesToRegion(call, result)) bytes = std::min(kTooLarge, bytes + Aligned(result.bytes()));
    }
  }
  return bytes;
}

void PlaceResults(const SharedRegion& region, std::vector<AdmittedCall>& calls) {
  int64_t offset = 0;
  for (AdmittedCall& call : calls) {
    for (const ResultSpec& result : call.plan.results) {
      std::optional<SharedResult>& place = call.shared_results.emplace_back();
      if (!GoesToRegion(call, result) || result.bytes() > std::ssize(region.bytes) - offset)
        continue;
      place = {offset, {region.owner, region.bytes.data() + offset}, region.gpu};
      offset += Aligned(result.bytes());
    }
  }
}

std::shared_ptr<void> InPlace(const AdmittedCall& call, const CheckedArgument& argument) {
  if (!IsShared(argument)) return nullptr;
  const InlineTensor& tensor = *argument.tensor;
  return CanStay(call.home(), argument.dtype, tensor.bytes.data(), tensor.gpu) ? MemoryOf(tensor)
                                                                               : nullptr;
}

std::shared_ptr<void> InPlace(const AdmittedCall& call, size_t result) {
  const std::optional<SharedResult>& place = call.shared_results[result];
  if (!place ||
      !CanStay(call.home(), call.plan.results[result].dtype, place->memory.get(), place->gpu))
    return nullptr;
  return place->memory;
}

Status CopySharedArguments(const AdmittedCall& call) {
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const CheckedArgument& argument = call.arguments[i];
    if (IsShared(argument) && InPlace(call, argument) == nullptr)
      LOSSD_RETURN_IF_ERROR(CopyArgument(*argument.tensor, *call.inputs[i].buffers[0]));
  }
  return Ok{};
}

Status CopySharedResults(const AdmittedCall& call) {
  for (size_t result = 0; result < call.results.size(); ++result) {
    if (call.shared_results[result] && InPlace(call, result) == nullptr)
      LOSSD_RETURN_IF_ERROR(CopyResult(call.results[result], *call.shared_results[result]));
  }
  return Ok{};
}

}  // namespace lossd::server
