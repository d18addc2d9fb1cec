// What a checkpoint holds beside its tensors' bytes. docs/checkpoints.md gives the format.

#ifndef LOSSD_SERVER_CHECKPOINTS_MANIFEST_H_
#define LOSSD_SERVER_CHECKPOINTS_MANIFEST_H_

#include "server/training/trainer.h"

namespace lossd::server {

inline constexpr int kCheckpointFormat = 1;

inline constexpr char kManifestFile[] = "manifest.json";
inline constexpr char kChecksumFile[] = "manifest.json.sha256";
inline constexpr char kResidentsFile[] = "residents.safetensors";
inline constexpr char kStateFile[] = "optimizer.safetensors";

// The names of each pool's devices.
using PoolLayout = std::map<std::string, std::vector<std::string>>;

struct Manifest {
  // Where it was saved. All of it is empty if lossd 0.1 wrote it.
  struct Setting {
    std::string job;
    int64_t number = 0;
    PoolLayout pools;
  };

  struct Entry {
    std::string name;
    std::string key;                   // In the file of residents.
    std::vector<std::string> devices;  // Of its replicas, or of its first shard.
    std::string origin;
    int64_t version = 0;
    std::string revision;
    std::string group;
    int64_t optimizer_steps = 0;
    std::map<std::string, std::string> optimizer_state;  // Keys in the file of optimizer state.
    std::vector<std::string> shards;                     // Their devices, if it is sharded.
  };

  std::vector<Entry> residents;
  std::map<std::string, GroupState> groups;
  std::map<std::string, std::string> checksums;  // By file.
  Setting setting;
};

std::string FormatManifest(const Manifest& manifest);

// Any text gives a result or an error.
Result<Manifest> ParseManifest(std::string_view text);

// A CHECKPOINT_DAMAGED that says only what is wrong.
Violation Damage(const std::string& problem);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_MANIFEST_H_
