// The safetensors format: the length of a JSON header in 8 bytes, the header, then the data.

#ifndef LOSSD_COMMON_SAFETENSORS_H_
#define LOSSD_COMMON_SAFETENSORS_H_

#include <map>
#include <string>

#include "common/files.h"

namespace lossd {

using TensorMap = std::map<std::string, Tensor>;

// The tensors share `file`, and may be unaligned. Any bytes at all give a result or an error.
Result<TensorMap> ParseSafetensors(const SharedBytes& file);

// The one key that cannot be a tensor's.
inline constexpr char kSafetensorsMetadata[] = "__metadata__";

struct SafetensorsLayout {
  std::string header;              // With its length before it.
  std::vector<std::string> order;  // In which the tensors' bytes follow.
};

// It reads only the tensors' types and shapes.
Result<SafetensorsLayout> LayOutSafetensors(const TensorMap& tensors);

Status WriteSafetensors(const std::string& path, const TensorMap& tensors);

}  // namespace lossd

#endif  // LOSSD_COMMON_SAFETENSORS_H_
