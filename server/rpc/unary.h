#ifndef LOSSD_SERVER_RPC_UNARY_H_
#define LOSSD_SERVER_RPC_UNARY_H_

#include <google/protobuf/message.h>
#include <grpcpp/support/server_callback.h>

#include <optional>
#include <stop_token>

#include "server/rpc/backend.h"

namespace lossd::server {

// A unary request that has been let in. It must be answered once, on any thread, and then deletes
// itself.
class Unary : public grpc::ServerUnaryReactor {
 public:
  Unary(Context& context, StallWatch& stalls, grpc::ByteBuffer& reply)
      : context_(context), stalls_(stalls), reply_(reply) {}

  void Admit(Engine engine) { engine_.emplace(std::move(engine)); }
  const Engine& engine() const { return *engine_; }
  Cancellation cancellation() const { return {stop_.get_token()}; }

  // Holds it until the client has taken the reply, or has stalled.
  void HoldBuffer(Reservation buffer) { buffer_ = std::move(buffer); }

  void Succeed(const google::protobuf::Message& response);
  void Fail(const Error& error);

  void OnCancel() override { stop_.request_stop(); }
  void OnDone() override;

 private:
  Context& context_;
  StallWatch& stalls_;
  grpc::ByteBuffer& reply_;
  std::optional<Engine> engine_;
  std::optional<Reservation> buffer_;
  std::stop_source stop_;
};

template <class Response>
class UnaryOf final : public Unary {
 public:
  using Unary::Unary;

  // A function that takes a Result, and answers: after encode(its value, response), if it has one.
  template <class Encode>
  auto Answerer(Encode encode) {
    return [this, encode](const auto& result) {
      if (!result.ok()) return Fail(result.error());
      Response response;
      encode(*result, response);
      Succeed(response);
    };
  }

  // With an empty response.
  auto Answerer() {
    return Answerer([](const auto& /*value*/, Response& /*response*/) {});
  }
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_UNARY_H_
