#ifndef LOSSD_SERVER_OPS_INITIALIZERS_H_
#define LOSSD_SERVER_OPS_INITIALIZERS_H_

#include <functional>

#include "lossd/types.h"
#include "server/devices/device.h"

namespace lossd::server {

// Gives the kernel that fills a tensor at an address. It needs no scratch.
using FillKernel = std::function<Kernel(std::byte* address)>;

// Checks an initializer for a new tensor of `count` elements.
Result<FillKernel> BindInitializer(const Initializer& initializer, DType dtype, int64_t count);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_INITIALIZERS_H_
