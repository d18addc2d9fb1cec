#include "server/checkpoints/model_files.h"

#include <nlohmann/json.hpp>

#include "common/macros.h"
#include "common/text.h"
#include "server/checkpoints/data_dir.h"

namespace lossd::server {
namespace {

using Shards = std::map<std::string, std::vector<std::string>>;  // Tensors' names, by file.

Violation BadModel(const std::string& message, const std::string& fix) {
  return {.reason = reason::kInvalidValue, .message = message + ".", .fix = fix};
}

Violation NoTensor(const std::string& name, const std::vector<std::string>& names) {
  return {.reason = reason::kTensorNotFound,
          .message = "there is no tensor " + Quote(name) + ".",
          .fix = SuggestName(name, names)};
}

// As transformers chooses, and else the only one that there is.
Result<Path> ModelIn(const Path& folder) {
  LOSSD_ASSIGN_OR_RETURN(const std::vector<Path> entries, EntriesOf(folder));
  for (const char* usual : {"model.safetensors", "model.safetensors.index.json"}) {
    if (std::ranges::find(entries, folder / usual) != entries.end()) return folder / usual;
  }
  for (const char* ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> found;
    for (const Path& entry : entries) {
      const std::string name = entry.filename();
      if (name.ends_with(ending) && !name.starts_with('.')) found.push_back(name);
    }
    if (found.size() == 1) return folder / found[0];
    if (!found.empty())
      return BadModel("the folder has " + JoinQuoted(found), "name the files that you want.");
  }
  return BadModel("the folder has no .safetensors file",
                  "save the model as safetensors: lossd reads no .bin or .pt file.");
}

Result<SafetensorsFile> ReadFile(const Path& path) {
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes file, MapFile(path));
  return ParseAnySafetensors(file);
}

Result<Shards> ReadIndex(const Path& path) {
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes file, MapFile(path));
  const std::string_view text(reinterpret_cast<const char*>(file.bytes.data()), file.bytes.size());
  try {
    const std::map<std::string, std::string> files = nlohmann::json::parse(text).at("weight_map");
    Shards shards;
    for (const auto& [name, shard] : files) shards[shard].push_back(name);
    return shards;
  } catch (const nlohmann::json::exception&) {
    return BadModel("it is not an index of shards, with a weight_map",
                    "name the model's folder, or its model.safetensors.index.json.");
  }
}

Status Take(const SafetensorsFile& from, const std::string& name, SafetensorsFile& to) {
  if (from.tensors.contains(name)) {
    to.tensors[name] = from.tensors.at(name);
  } else if (from.foreign.contains(name)) {
    to.foreign[name] = from.foreign.at(name);
  } else {
    std::vector<std::string> names;
    for (const auto& [known, tensor] : from.tensors) names.push_back(known);
    return NoTensor(name, names);
  }
  return Ok{};
}

Status TakeFromShard(const Path& path, const std::vector<std::string>& names, SafetensorsFile& to) {
  LOSSD_ASSIGN_OR_RETURN(const SafetensorsFile shard, ReadFile(path));
  for (const std::string& name : names) LOSSD_RETURN_IF_ERROR(Take(shard, name, to));
  return Ok{};
}

Result<SafetensorsFile> ReadShards(const Path& index, const std::optional<std::string>& only) {
  LOSSD_ASSIGN_OR_RETURN(Shards shards, ReadIndex(index));
  SafetensorsFile model;
  std::vector<std::string> all;
  for (auto& [shard, names] : shards) {
    all.insert(all.end(), names.begin(), names.end());
    if (only) std::erase_if(names, [&](const std::string& name) { return name != *only; });
    if (names.empty()) continue;
    const Status taken = TakeFromShard(index.parent_path() / shard, names, model);
    if (taken.ok()) continue;
    Violation failure = taken.error().violations[0];
    failure.message.insert(0, "the shard " + Quote(shard) + ": ");
    return failure;
  }
  if (only && model.tensors.empty() && model.foreign.empty()) return NoTensor(*only, all);
  return model;
}

}  // namespace

Result<SafetensorsFile> ReadModel(const std::string& path, const std::optional<std::string>& only) {
  Path file = path;
  if (std::error_code ignored; is_directory(file, ignored)) {
    LOSSD_ASSIGN_OR_RETURN(file, ModelIn(file));
  }
  LOSSD_ASSIGN_OR_RETURN(SafetensorsFile model,
                         file.extension() == ".json" ? ReadShards(file, only) : ReadFile(file));
  if (only) {
    const SafetensorsFile whole = std::exchange(model, {});
    LOSSD_RETURN_IF_ERROR(Take(whole, *only, model));
  }
  if (model.tensors.empty() && !model.foreign.empty())
    return model.Refusal(model.foreign.begin()->first);
  return model;
}

}  // namespace lossd::server
