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

Status WriteSafetensors(const std::string& path, const TensorMap& tensors);

}  // namespace lossd

#endif  // LOSSD_COMMON_SAFETENSORS_H_
