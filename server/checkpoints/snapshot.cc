#include "server/checkpoints/snapshot.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/checkpoints/sha256.h"

namespace lossd::server {
namespace {

// In the form that `sha256sum --check` reads.
std::string ChecksumLine(ByteSpan manifest) {
  return absl::StrCat(Sha256().Add(manifest).Finish(), "  ", kManifestFile, "\n");
}

std::string_view AsText(ByteSpan bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// A safetensors file whose tensors are on devices.
class TensorFile {
 public:
  void Add(const std::string& key, DType dtype, const Shape& shape, TensorMemory memory) {
    types_[key] = {dtype, shape};
    memories_[key] = std::move(memory);
  }

  // Returns the checksum. The file is not yet synced.
  Result<std::string> WriteTo(FileWriter& file, const Cancellation& cancellation) const {
    Sha256 checksum;
    const auto append = [&](ByteSpan bytes) -> Status {
      LOSSD_RETURN_IF_ERROR(cancellation.Check());
      checksum.Add(bytes);
      return file.Append(bytes);
    };
    LOSSD_ASSIGN_OR_RETURN(const SafetensorsLayout layout, LayOutSafetensors(types_));
    LOSSD_RETURN_IF_ERROR(append(std::as_bytes(std::span(layout.header))));
    for (const std::string& key : layout.order)
      LOSSD_RETURN_IF_ERROR(memories_.at(key).Read(append));
    return checksum.Finish();
  }

 private:
  TensorMap types_;
  std::map<std::string, TensorMemory> memories_;
};

Result<Manifest> WriteTensors(const Still& still, FileWriter& residents_file,
                              FileWriter& state_file, const Cancellation& cancellation) {
  Manifest manifest = {.groups = still.groups};
  TensorFile residents;
  TensorFile state;
  for (const StoredPtr& stored : still.tensors) {
    const Resident& info = stored->info;
    LOSSD_RETURN_IF_ERROR(stored->CheckWhole("name"));
    // No resident's name starts with '~', and safetensors keeps this one for itself.
    const std::string key = info.name == kSafetensorsMetadata ? "~" + info.name : info.name;
    Manifest::Entry entry = {info.name,    key,           info.devices, info.origin,
                             info.version, info.revision, info.group,   stored->optimizer.steps};
    if (stored->values.is_sharded) entry.shards = std::exchange(entry.devices, {info.devices[0]});
    residents.Add(key, info.dtype, info.shape, stored->values);
    for (const auto& [name, tensor] : stored->optimizer.tensors) {
      state.Add(entry.optimizer_state[name] = absl::StrCat(info.name, "/", name), DType::kFloat32,
                tensor.shape, tensor.memory);
    }
    manifest.residents.push_back(std::move(entry));
  }
  LOSSD_ASSIGN_OR_RETURN(manifest.checksums[kResidentsFile],
                         residents.WriteTo(residents_file, cancellation));
  LOSSD_ASSIGN_OR_RETURN(manifest.checksums[kStateFile], state.WriteTo(state_file, cancellation));
  return manifest;
}

Violation Altered(const std::string& file) { return Damage(file + " does not match its checksum"); }

Result<TensorMap> ReadTensorFile(const Path& folder, const std::string& name, Manifest& manifest) {
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes file, MapFile(folder / name));
  if (Sha256OfMapped(file.bytes) != manifest.checksums[name]) return Altered(name);
  return ParseSafetensors(file);
}

// Kernels trust these shapes, and a checksum does not prove who wrote them.
Status CheckEntry(const Snapshot& saved, const Manifest::Entry& entry) {
  const auto values = saved.residents.find(entry.key);
  if (values == saved.residents.end()) return Damage("it lacks the values of " + Quote(entry.name));
  if (values->second.shape.size() > kMaxRank)
    return Damage(Quote(entry.name) + " has too many axes");
  if (entry.group.empty()) return Ok{};
  const Resident parameter = {.name = entry.name,
                              .dtype = values->second.dtype,
                              .shape = values->second.shape,
                              .devices = entry.devices};
  LOSSD_RETURN_IF_ERROR(CheckTrainable(parameter));
  const Optimizer& optimizer = *saved.manifest.groups.at(entry.group).optimizer;
  for (const auto& [name, key] : entry.optimizer_state) {
    LOSSD_ASSIGN_OR_RETURN(const Shape shape, optimizer.StateShape(parameter, name));
    const auto state = saved.state.find(key);
    if (state == saved.state.end() || state->second.dtype != DType::kFloat32 ||
        state->second.shape != shape) {
      return Damage(absl::StrCat("it lacks ", FormatType(DType::kFloat32, shape), " ", Quote(key)));
    }
  }
  return Ok{};
}

Result<Snapshot> ReadFiles(const Path& folder) {
  Snapshot saved;
  LOSSD_ASSIGN_OR_RETURN(saved.manifest, ReadManifest(folder));
  LOSSD_ASSIGN_OR_RETURN(saved.residents, ReadTensorFile(folder, kResidentsFile, saved.manifest));
  LOSSD_ASSIGN_OR_RETURN(saved.state, ReadTensorFile(folder, kStateFile, saved.manifest));
  for (const Manifest::Entry& entry : saved.manifest.residents)
    LOSSD_RETURN_IF_ERROR(CheckEntry(saved, entry));
  return saved;
}

Violation Damaged(const Path& folder, const Violation& cause) {
  const bool has_own_fix = cause.reason == reason::kCheckpointDamaged && !cause.fix.empty();
  return {.reason = reason::kCheckpointDamaged,
          .arguments = {"name"},
          .message = absl::StrCat("the checkpoint in ", folder.string(),
                                  " cannot be restored: ", cause.message),
          .fix = has_own_fix ? cause.fix
                             : "put back a good copy; or move that folder out of --data_dir, which "
                               "leaves the checkpoint before it as the newest."};
}

}  // namespace

Status WriteSnapshot(Still still, Manifest::Setting setting, const Path& folder,
                     const Cancellation& cancellation) {
  FileWriter residents(folder / kResidentsFile, Readers::kOwner);
  FileWriter state(folder / kStateFile, Readers::kOwner);
  LOSSD_ASSIGN_OR_RETURN(Manifest manifest, WriteTensors(still, residents, state, cancellation));
  still = {};
  LOSSD_RETURN_IF_ERROR(residents.Commit());
  LOSSD_RETURN_IF_ERROR(state.Commit());
  manifest.setting = std::move(setting);
  const std::string text = FormatManifest(manifest);
  const std::string checksum = ChecksumLine(std::as_bytes(std::span(text)));
  LOSSD_RETURN_IF_ERROR(
      WriteFile(folder / kManifestFile, {std::as_bytes(std::span(text))}, Readers::kOwner));
  LOSSD_RETURN_IF_ERROR(
      WriteFile(folder / kChecksumFile, {std::as_bytes(std::span(checksum))}, Readers::kOwner));
  return cancellation.Check();
}

Result<Manifest> ReadManifest(const Path& folder) {
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes text, MapFile(folder / kManifestFile));
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes checksum, MapFile(folder / kChecksumFile));
  if (AsText(checksum.bytes) != ChecksumLine(text.bytes)) return Altered(kManifestFile);
  return ParseManifest(AsText(text.bytes));
}

Result<Snapshot> ReadSnapshot(const Path& folder) {
  Result<Snapshot> saved = ReadFiles(folder);
  if (!saved.ok()) return Damaged(folder, saved.error().violations[0]);
  return saved;
}

}  // namespace lossd::server
