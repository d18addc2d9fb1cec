#ifndef LOSSD_SERVER_OPS_INITIALIZERS_H_
#define LOSSD_SERVER_OPS_INITIALIZERS_H_

#include <functional>

#include "lossd/types.h"
#include "server/runtime/layout.h"

namespace lossd::server {

// Gives the kernels that fill some rows of a tensor, at an address. They need no scratch.
using FillKernels = std::function<std::vector<Kernel>(std::byte* address, RowRange rows)>;

// Checks an initializer for a new tensor.
Result<FillKernels> BindInitializer(const Initializer& initializer, DType dtype,
                                    const Shape& shape);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_INITIALIZERS_H_
