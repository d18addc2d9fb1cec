#ifndef LOSSD_SERVER_LISTEN_FLAGS_H_
#define LOSSD_SERVER_LISTEN_FLAGS_H_

#include "server/rpc/server.h"

namespace lossd::server {

// Fails for an address that other machines can reach, unless clients must authenticate.
Result<ListenOptions> ListenOptionsFromFlags();

}  // namespace lossd::server

#endif  // LOSSD_SERVER_LISTEN_FLAGS_H_
