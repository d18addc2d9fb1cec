// The safetensors format: the length of a JSON header in 8 bytes, the header, then the data.

#ifndef LOSSD_COMMON_SAFETENSORS_H_
#define LOSSD_COMMON_SAFETENSORS_H_

#include <map>
#include <string>

#include "common/files.h"

namespace lossd {

using TensorMap = std::map<std::string, Tensor>;

struct SafetensorsFile {
  // Why one of `foreign` cannot be used.
  Violation Refusal(const std::string& name) const;

  TensorMap tensors;                           // They share the file's bytes, and may be unaligned.
  std::map<std::string, std::string> foreign;  // The types, such as F8_E4M3, that lossd lacks.
};

// Any bytes at all give a result or an error.
Result<SafetensorsFile> ParseAnySafetensors(const SharedBytes& file);

// Also fails if any tensor is foreign.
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
