#ifndef LOSSD_SERVER_RPC_ROUTES_H_
#define LOSSD_SERVER_RPC_ROUTES_H_

#include <grpcpp/impl/server_callback_handlers.h>
#include <grpcpp/impl/service_type.h>

#include <memory>

#include "common/macros.h"
#include "google/protobuf/descriptor.h"
#include "proto/convert.h"
#include "server/rpc/parse.h"
#include "server/rpc/tensor_streams.h"
#include "server/rpc/unary.h"

namespace lossd::server {

// A generated service whose methods get their handlers by name. They all take raw bytes, so that a
// request is let in, and its parts are counted, before anything is made of it. No handler waits.
template <class Generated>
class Routes final : public Generated::Service {
 public:
  using Bytes = grpc::ByteBuffer;

  explicit Routes(const Backend& backend) : backend_(backend) {}

  // The request is freed when handle(request, call) returns.
  template <class Request, class Response, class Handle>
  void AddUnary(const char* method, Handle handle, Needs needs = Needs::kResidents) {
    const auto serve = [=, this](Context* context, const Bytes* bytes, Bytes* reply) {
      auto* const call = new UnaryOf<Response>(*context, backend_.stalls, *reply);
      Request request;
      Result<Engine> engine = Open(*context, *bytes, needs, request);
      if (engine.ok()) {
        call->Admit(*std::move(engine));
        handle(request, *call);
      } else {
        call->Fail(engine.error());
      }
      return call;
    };
    Add(method, new grpc::internal::CallbackUnaryHandler<Bytes, Bytes>(serve));
  }

  // handle(context, a Result of the engine, request) gives the reactor.
  template <class Request, class Handle>
  void AddServerStream(const char* method, Handle handle, Needs needs = Needs::kResidents) {
    const auto serve = [=, this](Context* context, const Bytes* bytes) -> RawWriteReactor* {
      Request request;
      const Result<Engine> engine = Open(*context, *bytes, needs, request);
      return handle(*context, engine, request);
    };
    Add(method, new grpc::internal::CallbackServerStreamingHandler<Bytes, Bytes>(serve));
  }

  // open(engine, the first message) gives the Exchange.
  template <class Request, class OpenWith>
  void AddExchange(const char* method, OpenWith open) {
    const auto serve = [=, this](Context* context) {
      const auto take_header = [=, this](const Bytes& bytes) -> Result<Exchange> {
        Request request;
        LOSSD_ASSIGN_OR_RETURN(const Engine engine, backend_.Enter(*context));
        LOSSD_RETURN_IF_ERROR(ParseRequest(bytes, request));
        return open(engine, request);
      };
      return ServeExchange(*context, backend_.stalls, take_header);
    };
    Add(method, new grpc::internal::CallbackBidiHandler<Bytes, Bytes>(serve));
  }

 private:
  Result<Engine> Open(const Context& context, const Bytes& bytes, Needs needs,
                      google::protobuf::Message& request) const {
    Result<Engine> engine = backend_.Enter(context, needs);
    const Status parsed = engine.ok() ? ParseRequest(bytes, request) : Ok{};
    // gRPC would keep them while the request waits in a queue. It did not make them const.
    const_cast<Bytes&>(bytes).Clear();
    if (!parsed.ok()) return parsed.error();
    return engine;
  }

  void Add(const char* method, grpc::internal::MethodHandler* handler) {
    const auto* const service =
        google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(
            Generated::service_full_name());
    this->MarkMethodRawCallback(service->FindMethodByName(method)->index(), handler);
  }

  const Backend& backend_;
};

// Answers a call whose response is one resident.
template <class Response>
auto WithResident(UnaryOf<Response>& call) {
  return call.Answerer([](const Resident& resident, Response& response) {
    *response.mutable_resident() = ToProto(resident);
  });
}

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_ROUTES_H_
