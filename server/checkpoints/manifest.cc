#include "server/checkpoints/manifest.h"

#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::server {

// These names are the format.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Entry, name, key, devices, origin, version, revision,
                                   group, optimizer_steps, optimizer_state)

namespace {

using nlohmann::json;

bool IsCount(int64_t value) { return value >= 0 && value < INT64_MAX / 2; }

// Throws for a field that is missing, or of another type.
Result<Manifest> Parse(const json& root) {
  if (const int64_t format = root.at("format_version"); format != kCheckpointFormat) {
    Violation unknown = Damage(absl::StrCat("it has format version ", format,
                                            ", but this lossd reads ", kCheckpointFormat));
    unknown.fix = "open it with the lossd that wrote it, or a later one.";
    return unknown;
  }
  Manifest manifest = {.residents = root.at("residents"),
                       .checksums = root.at("sha256"),
                       .setting = {root.value("job", ""), root.value("number", int64_t{0}),
                                   root.value("pools", PoolLayout())}};
  for (const auto& [key, group] : root.at("groups").items()) {
    LOSSD_ASSIGN_OR_RETURN(const Optimizer* const optimizer, FindOptimizer(group.at("optimizer")));
    manifest.groups[key] = {optimizer, group.at("steps")};
    if (!IsCount(manifest.groups[key].steps)) return Damage("a group's steps are no count");
  }
  std::set<std::string> names;
  for (Manifest::Entry& entry : manifest.residents) {
    entry.shards = root.at("residents").at(names.size()).value("shards", entry.shards);
    const bool has_group =
        entry.group.empty() ? entry.optimizer_state.empty() : manifest.groups.contains(entry.group);
    if (!has_group || !names.insert(entry.name).second || !IsCount(entry.version) ||
        !IsCount(entry.optimizer_steps))
      return Damage("the manifest's entry for " + Quote(entry.name) + " is not valid");
  }
  return manifest;
}

}  // namespace

Violation Damage(const std::string& problem) {
  return {.reason = reason::kCheckpointDamaged, .message = problem + "."};
}

std::string FormatManifest(const Manifest& manifest) {
  json groups = json::object();
  for (const auto& [key, group] : manifest.groups)
    groups[key] = {{"optimizer", group.optimizer->name}, {"steps", group.steps}};
  json residents = manifest.residents;
  for (size_t i = 0; i < residents.size(); ++i) {
    if (!manifest.residents[i].shards.empty())
      residents[i]["shards"] = manifest.residents[i].shards;
  }
  const json root = {{"format_version", kCheckpointFormat},
                     {"sha256", manifest.checksums},
                     {"groups", groups},
                     {"job", manifest.setting.job},
                     {"number", manifest.setting.number},
                     {"pools", manifest.setting.pools},
                     {"residents", residents}};
  return root.dump(2, ' ', false, json::error_handler_t::replace) + "\n";
}

Result<Manifest> ParseManifest(std::string_view text) {
  try {
    return Parse(json::parse(text));
  } catch (const json::exception& error) {
    return Damage("its manifest cannot be read: " + Clip(error.what(), 160));
  }
}

}  // namespace lossd::server
