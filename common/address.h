#ifndef LOSSD_COMMON_ADDRESS_H_
#define LOSSD_COMMON_ADDRESS_H_

#include <string_view>

namespace lossd {

// Whether a gRPC address can only mean this machine: a unix socket, localhost, or loopback in
// numbers. Any other name may come to mean any address.
bool IsLocalAddress(std::string_view address);

}  // namespace lossd

#endif  // LOSSD_COMMON_ADDRESS_H_
