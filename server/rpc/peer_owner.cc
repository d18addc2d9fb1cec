#include "server/rpc/peer_owner.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/address.h"

namespace lossd::server {
namespace {

template <class Body>
struct NetlinkMessage {
  nlmsghdr header;
  Body body;
};

// For the one socket whose own end is `peer`.
std::optional<inet_diag_req_v2> QueryFor(const std::string& peer, const std::string& listen_host,
                                         uint16_t port) {
  const std::optional<HostAndPort> from =
      SplitAddress(absl::StrReplaceAll(peer, {{"%5B", "["}, {"%5D", "]"}}));
  if (!from) return std::nullopt;
  const bool is_v6 = peer.starts_with("ipv6:");
  const int family = is_v6 ? AF_INET6 : AF_INET;
  inet_diag_req_v2 query = {.sdiag_family = static_cast<uint8_t>(family),
                            .sdiag_protocol = IPPROTO_TCP,
                            .idiag_states = ~0U,
                            .id = {.idiag_sport = htons(from->port),
                                   .idiag_dport = htons(port),
                                   .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
  const char* const localhost = is_v6 ? "::1" : "127.0.0.1";
  const char* const to = listen_host == "localhost" ? localhost : listen_host.c_str();
  if (inet_pton(family, from->host.c_str(), query.id.idiag_src) != 1 ||
      inet_pton(family, to, query.id.idiag_dst) != 1)
    return std::nullopt;
  return query;
}

// The kernel has answered by the time that send returns.
std::optional<uid_t> Ask(const Descriptor& kernel, const inet_diag_req_v2& query) {
  const NetlinkMessage<inet_diag_req_v2> request = {{.nlmsg_len = sizeof(request),
                                                     .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                                                     .nlmsg_flags = NLM_F_REQUEST},
                                                    query};
  NetlinkMessage<inet_diag_msg> reply = {};
  if (send(kernel.get(), &request, sizeof(request), 0) < 0 ||
      recv(kernel.get(), &reply, sizeof(reply), MSG_DONTWAIT) != sizeof(reply) ||
      reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
    return std::nullopt;
  // A socket that has been closed is shown as root's, and a listener stands in for a missing one.
  if (reply.body.idiag_inode == 0 || reply.body.idiag_state == TCP_LISTEN) return std::nullopt;
  return reply.body.idiag_uid;
}

}  // namespace

PeerOwners::PeerOwners()
    : kernel_(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG)) {}

Status PeerOwners::CheckIsOurs(const std::string& peer, const std::string& listen_host,
                               uint16_t port) {
  std::optional<uid_t> owner;
  if (const auto query = QueryFor(peer, listen_host, port)) {
    const std::lock_guard lock(mutex_);
    owner = Ask(kernel_, *query);
  }
  if (owner == geteuid() || owner == 0U) return Ok{};
  return Violation{
      .reason = reason::kUnauthenticated,
      .message = absl::StrCat("the server has no token, so it serves only its own user and root, ",
                              owner ? absl::StrCat("not user ", *owner, ".")
                                    : "and the kernel does not say whose this connection is."),
      .fix =
          "start the server and its clients with the same LOSSD_TOKEN; or start it with "
          "--allow_unauthenticated, to let in every user of its host."};
}

}  // namespace lossd::server
