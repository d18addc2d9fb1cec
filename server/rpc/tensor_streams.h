// The RPCs that carry tensors: a header, then chunks, in either direction.

#ifndef LOSSD_SERVER_RPC_TENSOR_STREAMS_H_
#define LOSSD_SERVER_RPC_TENSOR_STREAMS_H_

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <optional>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "server/engine/reading.h"
#include "server/rpc/stall_watch.h"

namespace lossd::server {

struct Reply {
  grpc::ByteBuffer header;
  std::vector<BufferPtr> downloads;  // Sent after the header, end to end.
  Reservation buffer;                // For the chunk that is on its way.
  std::shared_ptr<Reading> reading;  // In place of `downloads`.
};

using Respond = absl::AnyInvocable<void(Result<Reply>)>;

// A request whose first message was accepted.
struct Exchange {
  // If set, that message was a preview. This answers it, and the header is still to come.
  std::optional<grpc::ByteBuffer> announcement;
  std::vector<Upload> uploads;
  // Called once the uploads are full, and must respond once, on any thread. If the client leaves
  // first, it is dropped instead.
  absl::AnyInvocable<void(const Cancellation&, Respond)> run;
};

using OpenExchange = absl::AnyInvocable<Result<Exchange>(const grpc::ByteBuffer& header)>;
using RawBidiReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;
using RawWriteReactor = grpc::ServerWriteReactor<grpc::ByteBuffer>;

// The reactors delete themselves.
RawBidiReactor* ServeExchange(grpc::CallbackServerContext& context, StallWatch& stalls,
                              OpenExchange open);
RawWriteReactor* SendReply(grpc::CallbackServerContext& context, StallWatch& stalls,
                           absl::FunctionRef<void(const Cancellation&, Respond)> run);

// The error for a message that is not what the RPC's framing calls for.
Violation BadFraming(const std::string& problem);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_TENSOR_STREAMS_H_
