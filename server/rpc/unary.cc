#include "server/rpc/unary.h"

#include <grpcpp/impl/proto_utils.h>

#include "server/rpc/status.h"

namespace lossd::server {

void Unary::Succeed(const google::protobuf::Message& response) {
  bool is_own = false;
  const grpc::Status serialized =
      grpc::SerializationTraits<google::protobuf::Message>::Serialize(response, &reply_, &is_own);
  if (buffer_) stalls_.Restart(context_);
  Finish(serialized);
}

void Unary::Fail(const Error& error) { Finish(ToGrpcStatus(error)); }

void Unary::OnDone() {
  if (buffer_) stalls_.Stop(context_);
  delete this;
}

}  // namespace lossd::server
