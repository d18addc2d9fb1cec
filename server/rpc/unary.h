// What the services' unary handlers share.

#ifndef LOSSD_SERVER_RPC_UNARY_H_
#define LOSSD_SERVER_RPC_UNARY_H_

#include <grpcpp/grpcpp.h>

#include "server/devices/cancellation.h"
#include "server/rpc/status.h"

namespace lossd::server {

using Context = grpc::CallbackServerContext;
using Unary = grpc::ServerUnaryReactor;

template <class T>
Unary* Finish(Unary* reactor, const Result<T>& result) {
  reactor->Finish(result.ok() ? grpc::Status::OK : ToGrpcStatus(result.error()));
  return reactor;
}

inline Cancellation CancellationOf(const Context* context) {
  return {[context] { return context->IsCancelled(); }};
}

// Calls start(done), and answers when `done` gets a Result: after encode(value), if it has one.
template <class Start, class Encode>
Unary* AnswerLater(Context* context, Start start, Encode encode) {
  Unary* const reactor = context->DefaultReactor();
  start([=](const auto& result) {
    if (result.ok()) encode(*result);
    Finish(reactor, result);
  });
  return reactor;
}

template <class Start>
Unary* AnswerLater(Context* context, Start start) {
  return AnswerLater(context, start, [](Ok) {});
}

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_UNARY_H_
