#include "common/side_socket.h"

#include <sys/mman.h>
#include <sys/socket.h>

#include <cstring>
#include <vector>

namespace lossd {
namespace {

// A message of `text`, with room for a file.
struct Envelope {
  explicit Envelope(std::string& text) : piece{text.data(), text.size()} {}

  iovec piece;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header = {.msg_iov = &piece,
                   .msg_iovlen = 1,
                   .msg_control = control,
                   .msg_controllen = sizeof(control)};
};

}  // namespace

std::optional<Mapping> MapShared(const Descriptor& file, size_t size, int flags) {
  void* const address =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | flags, file.get(), 0);
  if (address == MAP_FAILED) return std::nullopt;
  return Mapping{{static_cast<std::byte*>(address), size},
                 {address, [size](void* mapped) { munmap(mapped, size); }}};
}

std::optional<sockaddr_un> UnixSocketOf(const std::string& address) {
  if (!address.starts_with("unix:")) return std::nullopt;
  const std::string path = address.substr(address.starts_with("unix://") ? 7 : 5);
  sockaddr_un name = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(name.sun_path)) return std::nullopt;
  path.copy(name.sun_path, path.size());
  return name;
}

std::optional<sockaddr_un> SideSocketOf(const std::string& address) {
  return UnixSocketOf(address + ".shm");
}

bool SendWithFile(const Descriptor& socket, std::string text, const Descriptor& file) {
  Envelope envelope(text);
  cmsghdr* const control = CMSG_FIRSTHDR(&envelope.header);
  *control = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int number = file.get();
  std::memcpy(CMSG_DATA(control), &number, sizeof(number));
  return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) == std::ssize(text);
}

TextWithFile ReceiveWithFile(const Descriptor& socket, size_t most_text) {
  std::string text(most_text, '\0');
  Envelope envelope(text);
  const ssize_t length = recvmsg(socket.get(), &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  cmsghdr* const control = length < 0 ? nullptr : CMSG_FIRSTHDR(&envelope.header);
  if (control == nullptr || control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS)
    return {};
  // The padding has room for a second one, which must be closed too.
  std::vector<Descriptor> files;
  for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= control->cmsg_len; at += sizeof(int)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(control) + at, sizeof(number));
    files.emplace_back(number);
  }
  if (files.size() != 1 || (envelope.header.msg_flags & MSG_TRUNC) != 0) return {};
  return {text.substr(0, length), std::move(files.front())};
}

}  // namespace lossd
