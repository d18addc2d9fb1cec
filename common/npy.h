// NumPy's .npy format, versions 1 to 3.

#ifndef LOSSD_COMMON_NPY_H_
#define LOSSD_COMMON_NPY_H_

#include <string>

#include "common/files.h"

namespace lossd {

bool LooksLikeNpy(ByteSpan file);

// The result shares `file`, unless that is big-endian or in Fortran order and so is copied. Any
// bytes at all give a result or an error.
Result<Tensor> ParseNpy(const SharedBytes& file);

// Fails for bfloat16, which the format lacks.
Status WriteNpy(const std::string& path, const Tensor& tensor);

}  // namespace lossd

#endif  // LOSSD_COMMON_NPY_H_
