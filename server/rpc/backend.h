#ifndef LOSSD_SERVER_RPC_BACKEND_H_
#define LOSSD_SERVER_RPC_BACKEND_H_

#include <grpcpp/server_context.h>

#include <functional>

#include "server/devices/reply_buffers.h"
#include "server/engine/request.h"
#include "server/rpc/regions.h"
#include "server/rpc/stall_watch.h"

namespace lossd::server {

using Context = grpc::CallbackServerContext;

// A request that uses a job's residents needs the job not to be suspended.
enum class Needs : uint8_t { kResidents, kJob };

// What the services are served from.
struct Backend {
  // Lets a request in, to the job that it names.
  Result<Engine> Enter(const Context& context, Needs needs = Needs::kResidents) const;

  const Pools& pools;
  Jobs& jobs;
  int max_queued_calls;
  CallObserver* observer;
  const ReplyBuffers& replies;
  const Regions& regions;
  StallWatch& stalls;
  std::function<Status(const Context&)> check_peer;
};

// It has not been checked.
std::string JobNameOf(const grpc::ServerContextBase& context);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_BACKEND_H_
