#ifndef LOSSD_SERVER_RPC_PEER_OWNER_H_
#define LOSSD_SERVER_RPC_PEER_OWNER_H_

#include <mutex>
#include <string>

#include "common/descriptor.h"
#include "lossd/error.h"

namespace lossd::server {

// Asks the kernel whose socket is at the other end of a TCP connection on loopback. Thread-safe.
class PeerOwners {
 public:
  PeerOwners();

  // `peer` is as gRPC writes it. It fails unless that is a socket of this process's user or of
  // root, which is connected to `port` of the address that the server listens on.
  Status CheckIsOurs(const std::string& peer, const std::string& listen_host, uint16_t port);

 private:
  std::mutex mutex_;
  const Descriptor kernel_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_PEER_OWNER_H_
