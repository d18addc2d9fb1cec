#include "server/checkpoints/loading.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/checkpoints/model_files.h"
#include "server/checkpoints/relocation.h"
#include "server/checkpoints/sha256.h"
#include "server/store/memory_errors.h"

namespace lossd::server {
namespace {

Status Fill(NewTensor& tensor, const Tensor& values, const Layout& layout) {
  if (values.shape.size() > kMaxRank) {
    return Violation{
        .reason = reason::kLimitExceeded,
        .message = absl::StrCat(Quote(tensor.naming.name), " has over ", kMaxRank, " axes."),
        .fix = "reshape it."};
  }
  Result<TensorMemory> memory = TensorMemory::AllocateToStay(layout, values.dtype, values.shape);
  if (!memory.ok())
    return ForPart(std::move(memory).error(), MemoryPart::kWeights, Quote(tensor.naming.name));
  tensor.values = *std::move(memory);
  for (const BufferPtr& buffer : tensor.values.buffers) buffer->reservation.MarkResident();
  return UploadMapped(values.bytes, tensor.values);
}

Layout LayOutLoaded(const Tensor& values, const Pool* pool, Relocation& relocation) {
  const Rows rows = RowsOf(values.shape);
  if (pool == nullptr)
    return relocation.PlaceWhole({}, values,
                                 [&](const Device*) { return std::ssize(values.bytes); });
  return {pool->devices,
          NeedsShards(pool->devices, rows.count, ByteCount(values.dtype, {{rows.width}}))};
}

// Turning FP8 into another type would leave out the scales, which are tensors of their own.
void WarnOfForeign(const std::string& source, const SafetensorsFile& model) {
  if (model.foreign.empty()) return;
  std::vector<std::string> names;
  names.reserve(model.foreign.size());
  for (const auto& [name, type] : model.foreign) names.push_back(name);
  spdlog::warn("--load {} leaves out {}, since lossd lacks types such as {}", Clip(source, 200),
               JoinQuoted(names), Quote(model.foreign.begin()->second));
}

Status Load(const Pools& pools, Store& store, const std::string& source, const Pool* pool) {
  const auto [path, only] = SplitKey(source);
  LOSSD_ASSIGN_OR_RETURN(const SafetensorsFile model, ReadModel(path, only));
  WarnOfForeign(source, model);
  const std::string file = (std::filesystem::path(path) / "").parent_path().filename();
  Relocation relocation(pools, {});
  std::vector<NewTensor> loaded;
  // The largest go first, since shards need room on every device.
  std::vector<std::pair<std::string, Tensor>> by_size(model.tensors.begin(), model.tensors.end());
  std::ranges::stable_sort(by_size, std::greater(),
                           [](const auto& named) { return named.second.bytes.size(); });
  for (const auto& [name, values] : by_size) {
    NewTensor& tensor = loaded.emplace_back(Naming{.name = name, .origin = "loaded from " + file},
                                            values.dtype, values.shape);
    if (const Status free = store.CheckNaming(tensor.naming); !free.ok()) {
      Violation taken = free.error().violations[0];
      taken.fix = "choose the file's tensors one by one, as in FILE.safetensors:TENSOR.";
      return taken;
    }
    tensor.digest = Sha256OfMapped(values.bytes, FormatType(values.dtype, values.shape));
    LOSSD_RETURN_IF_ERROR(Fill(tensor, values, LayOutLoaded(values, pool, relocation)));
  }
  LOSSD_RETURN_IF_ERROR(store.Insert(std::move(loaded)));
  return Ok{};
}

}  // namespace

Status LoadReadOnly(const Pools& pools, Store& store, const std::string& source, const Pool* pool) {
  const Status loaded = Load(pools, store, source, pool);
  if (loaded.ok()) return Ok{};
  Violation failure = loaded.error().violations[0];
  failure.arguments = {"load"};
  failure.message = absl::StrCat("--load ", Clip(source, 200), ": ", failure.message);
  return failure;
}

}  // namespace lossd::server
