#include "server/checkpoints/loading.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/safetensors.h"
#include "common/text.h"
#include "server/checkpoints/sha256.h"

namespace lossd::server {
namespace {

int64_t FreeBytes(const Device* device) {
  const MemoryBudget::Usage usage = device->memory().usage();
  return device->IsHealthy() ? usage.limit - usage.used : -1;
}

std::string DigestOf(const Tensor& tensor) {
  const std::string type = FormatType(tensor.dtype, tensor.shape);
  return Sha256().Add(std::as_bytes(std::span(type))).Add(tensor.bytes).Finish();
}

Result<TensorMap> ReadTensors(const std::string& path, const std::string& only) {
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes file, MapFile(path));
  LOSSD_ASSIGN_OR_RETURN(TensorMap tensors, ParseSafetensors(file));
  if (only.empty()) return tensors;
  if (tensors.contains(only)) return TensorMap{{only, tensors[only]}};
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return Violation{.reason = reason::kTensorNotFound,
                   .message = "the file has no tensor " + Quote(only) + ".",
                   .fix = SuggestName(only, names)};
}

Status Load(const Pools& pools, Store& store, const std::string& source, const Pool* pool) {
  constexpr std::string_view kSeparator = ".safetensors:";
  const size_t cut = source.find(kSeparator);
  const bool names_one = cut != std::string::npos;
  const std::string path = names_one ? source.substr(0, cut + kSeparator.size() - 1) : source;
  LOSSD_ASSIGN_OR_RETURN(const TensorMap tensors,
                         ReadTensors(path, names_one ? source.substr(path.size() + 1) : ""));
  Relocation relocation(pools);
  std::vector<NewTensor> loaded;
  for (const auto& [name, values] : tensors) {
    NewTensor& tensor = loaded.emplace_back();
    tensor.naming = {.name = name,
                     .origin = "loaded from " + std::filesystem::path(path).filename().string()};
    if (const Status free = store.CheckNaming(tensor.naming); !free.ok()) {
      Violation taken = free.error().violations[0];
      taken.fix = "choose the file's tensors one by one, as in FILE.safetensors:TENSOR.";
      return taken;
    }
    tensor.digest = DigestOf(values);
    LOSSD_RETURN_IF_ERROR(Fill(
        tensor, values,
        pool != nullptr ? pool->devices : relocation.DevicesFor({}, std::ssize(values.bytes))));
  }
  LOSSD_RETURN_IF_ERROR(store.Insert(std::move(loaded)));
  return Ok{};
}

}  // namespace

std::vector<Device*> Relocation::DevicesFor(const std::vector<std::string>& former, int64_t bytes) {
  std::vector<Device*> devices;
  for (Device* device : pools_.all().devices) {
    const bool held_it = std::ranges::find(former, device->name()) != former.end();
    if (held_it && FreeBytes(device) >= bytes) devices.push_back(device);
  }
  if (devices.empty()) devices = {StandInFor(former.empty() ? "" : former[0], bytes)};
  return devices;
}

Device* Relocation::StandInFor(const std::string& former, int64_t bytes) {
  Device*& stand_in = stand_ins_[former];
  for (const Pool* pool : {&pools_.default_pool(), &pools_.all()}) {
    if (stand_in != nullptr && FreeBytes(stand_in) >= bytes) break;
    stand_in = *std::ranges::max_element(pool->devices, {}, FreeBytes);
  }
  return stand_in;
}

Result<BufferPtr> CopyTo(Device& device, const Tensor& tensor, const std::string& name) {
  Result<BufferPtr> buffer = device.ReserveAndAllocate(std::ssize(tensor.bytes));
  if (!buffer.ok()) {
    Violation refusal = buffer.error().violations[0];
    refusal.message = absl::StrCat(Quote(name), " does not fit: ", refusal.message);
    return refusal;
  }
  LOSSD_RETURN_IF_ERROR(device.Upload(tensor.bytes, **buffer, 0));
  return buffer;
}

Status Fill(NewTensor& tensor, const Tensor& values, const std::vector<Device*>& devices) {
  if (values.shape.size() > kMaxRank) {
    return Violation{
        .reason = reason::kLimitExceeded,
        .message = absl::StrCat(Quote(tensor.naming.name), " has over ", kMaxRank, " axes."),
        .fix = "reshape it."};
  }
  tensor.dtype = values.dtype;
  tensor.shape = values.shape;
  for (Device* device : devices) {
    LOSSD_ASSIGN_OR_RETURN(BufferPtr buffer, CopyTo(*device, values, tensor.naming.name));
    (tensor.buffer == nullptr ? tensor.buffer : tensor.copies.emplace_back()) = std::move(buffer);
  }
  return Ok{};
}

Status LoadReadOnly(const Pools& pools, Store& store, const std::string& source, const Pool* pool) {
  const Status loaded = Load(pools, store, source, pool);
  if (loaded.ok()) return Ok{};
  Violation failure = loaded.error().violations[0];
  failure.arguments = {"load"};
  failure.message = absl::StrCat("--load ", Clip(source, 200), ": ", failure.message);
  return failure;
}

}  // namespace lossd::server
