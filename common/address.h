#ifndef LOSSD_COMMON_ADDRESS_H_
#define LOSSD_COMMON_ADDRESS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lossd {

struct HostAndPort {
  std::string host;  // In lower case, and without an IPv6 address's brackets.
  uint16_t port = 0;
};

// Of HOST:PORT, after any of gRPC's schemes. Nothing if either part is missing or the port is bad.
std::optional<HostAndPort> SplitAddress(std::string_view address);

// Whether it stands for every address of this machine, as 0.0.0.0:50051 does.
bool IsWildcardAddress(std::string_view address);

// Whether a gRPC address can only mean this machine: a unix socket, localhost, or loopback in
// numbers. Any other name may come to mean any address.
bool IsLocalAddress(std::string_view address);

}  // namespace lossd

#endif  // LOSSD_COMMON_ADDRESS_H_
