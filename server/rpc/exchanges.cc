#include "server/rpc/exchanges.h"

#include <algorithm>
#include <utility>

#include "common/macros.h"
#include "proto/chunks.h"
#include "proto/convert.h"
#include "server/engine/computation.h"
#include "server/rpc/encode.h"
#include "server/rpc/put.h"

namespace lossd::server {
namespace {

template <class Request>
Result<Request> ParseHeader(const grpc::ByteBuffer& bytes) {
  Request request;
  if (Parse(bytes, request) && request.has_header()) return request;
  return BadFraming("the first message of the stream is not a header");
}

// A stream sends its `bytes` a chunk at a time.
Result<Reservation> ReserveChunk(const ReplyBuffers& replies, const Device& device, int64_t bytes) {
  return replies.Reserve(device, std::min(bytes, kChunkBytes));
}

Result<Reply> ComputeReply(Result<std::vector<CallResult>> results, Reservation buffer) {
  if (!results.ok()) return std::move(results).error();
  v1::ComputeStreamResponse response;
  std::vector<BufferPtr> downloads = EncodeHeader(*results, *response.mutable_header());
  return Reply{Serialize(response), std::move(downloads), std::move(buffer)};
}

Result<Reply> PutReply(const Result<Resident>& resident) {
  LOSSD_RETURN_IF_ERROR(resident);
  v1::PutTensorStreamResponse response;
  *response.mutable_header()->mutable_resident() = ToProto(*resident);
  return Reply{Serialize(response), {}};
}

Result<Reply> ReadReply(const ReplyBuffers& replies, Result<Contents> found) {
  LOSSD_ASSIGN_OR_RETURN(Contents contents, std::move(found));
  LOSSD_ASSIGN_OR_RETURN(Reservation buffer,
                         ReserveChunk(replies, *contents.buffer->device, contents.buffer->size()));
  v1::ReadTensorResponse response;
  *response.mutable_header() = ToProto(contents.info);
  return Reply{Serialize(response), {std::move(contents.buffer)}, std::move(buffer)};
}

}  // namespace

Result<Exchange> OpenCompute(const Backend& backend, const grpc::ByteBuffer& bytes) {
  LOSSD_ASSIGN_OR_RETURN(const auto request, ParseHeader<v1::ComputeStreamRequest>(bytes));
  LOSSD_ASSIGN_OR_RETURN(const ComputeRequest decoded,
                         backend.regions.Decode(request.header(), Framing::kStream));
  LOSSD_ASSIGN_OR_RETURN(Computation computation, Computation::Prepare(backend.engine, decoded));
  Exchange exchange = {.uploads = computation.Uploads()};
  LOSSD_ASSIGN_OR_RETURN(
      Reservation buffer,
      ReserveChunk(backend.replies, computation.first_device(), computation.ResultBytes()));
  exchange.run = [computation = std::move(computation), buffer = std::move(buffer)](
                     const Cancellation& cancellation, Respond respond) mutable {
    auto done = [respond = std::move(respond), buffer = std::move(buffer)](auto results) mutable {
      Result<Reply> reply = ComputeReply(std::move(results), std::move(buffer));
      respond(std::move(reply));
    };
    std::move(computation).Run(cancellation, std::move(done));
  };
  return exchange;
}

Result<Exchange> OpenPut(const Engine& engine, const grpc::ByteBuffer& bytes) {
  LOSSD_ASSIGN_OR_RETURN(const auto request, ParseHeader<v1::PutTensorStreamRequest>(bytes));
  LOSSD_ASSIGN_OR_RETURN(Put put, Admit(engine, request.header(), Framing::kStream));
  Exchange exchange;
  if (request.header().tensor().streamed()) exchange.uploads = {{"tensor", put.buffer}};
  exchange.run = [commit = std::move(put.commit)](const Cancellation& cancellation,
                                                  Respond respond) mutable {
    commit(cancellation, [respond = std::move(respond)](const Result<Resident>& resident) mutable {
      respond(PutReply(resident));
    });
  };
  return exchange;
}

void StartRead(const Backend& backend, const grpc::ByteBuffer& bytes, Respond respond) {
  v1::ReadTensorRequest request;
  if (!Parse(bytes, request)) return respond(BadFraming("the message is not a ReadTensorRequest"));
  Read(backend.engine, {FromProto(request.resident()), request.state()},
       [&backend, respond = std::move(respond)](Result<Contents> contents) mutable {
         respond(ReadReply(backend.replies, std::move(contents)));
       });
}

}  // namespace lossd::server
