#ifndef LOSSD_SERVER_CHECKPOINTS_MODEL_FILES_H_
#define LOSSD_SERVER_CHECKPOINTS_MODEL_FILES_H_

#include <optional>
#include <string>

#include "common/safetensors.h"

namespace lossd::server {

// The tensors of a safetensors file, of a Hugging Face index of shards, or of a folder that has one
// of those. With `only`, it reads no other shard, and fails unless that tensor can be used.
Result<SafetensorsFile> ReadModel(const std::string& path, const std::optional<std::string>& only);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_MODEL_FILES_H_
