// What both ends of the socket for shared memory need. docs/shared-memory.md has its protocol.

#ifndef LOSSD_COMMON_SIDE_SOCKET_H_
#define LOSSD_COMMON_SIDE_SOCKET_H_

#include <sys/un.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "common/descriptor.h"

namespace lossd {

// Shared memory, which stays mapped while any copy of `owner` lives.
struct Mapping {
  std::span<std::byte> bytes;
  std::shared_ptr<void> owner;
};

// Of a region's key; and of the pattern at each end of a GPU's region, which the key replaces.
inline constexpr size_t kRegionKeyBytes = 32;

// Nothing if the system refuses.
std::optional<Mapping> MapShared(const Descriptor& file, size_t size, int flags = 0);

// Nothing unless a gRPC address is unix:PATH, and short enough.
std::optional<sockaddr_un> UnixSocketOf(const std::string& address);

// The one beside a gRPC address.
std::optional<sockaddr_un> SideSocketOf(const std::string& address);

bool SendWithFile(const Descriptor& socket, std::string text, const Descriptor& file);

struct TextWithFile {
  std::string text;
  Descriptor file;
};

// Never waits. The file is not open unless a whole message came with one.
TextWithFile ReceiveWithFile(const Descriptor& socket, size_t most_text);

}  // namespace lossd

#endif  // LOSSD_COMMON_SIDE_SOCKET_H_
