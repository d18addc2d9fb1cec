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

Result<Reply> ReadReply(const ReplyBuffers& replies, Result<std::shared_ptr<Reading>> found) {
  LOSSD_ASSIGN_OR_RETURN(std::shared_ptr<Reading> reading, std::move(found));
  LOSSD_ASSIGN_OR_RETURN(Reservation buffer,
                         ReserveChunk(replies, reading->device(), reading->size()));
  v1::ReadTensorResponse response;
  *response.mutable_header() = ToProto(reading->info());
  return Reply{
      .header = Serialize(response), .buffer = std::move(buffer), .reading = std::move(reading)};
}

Violation NoHeader() { return BadFraming("the first message of the stream is not a header"); }

Result<Exchange> Announce(const Engine& engine, const v1::ComputeRequest& preview) {
  LOSSD_ASSIGN_OR_RETURN(const int64_t region_bytes,
                         Computation::Preview(engine, Decode(preview, Framing::kStream)));
  v1::ComputeStreamResponse response;
  response.mutable_result_sizes()->set_region_bytes(region_bytes);
  return Exchange{.announcement = Serialize(response)};
}

}  // namespace

Result<Exchange> OpenCompute(const Backend& backend, const Engine& engine,
                             const v1::ComputeStreamRequest& first) {
  if (first.has_preview()) return Announce(engine, first.preview());
  if (!first.has_header()) return NoHeader();
  LOSSD_ASSIGN_OR_RETURN(const ComputeRequest decoded,
                         backend.regions.Decode(first.header(), Framing::kStream));
  LOSSD_ASSIGN_OR_RETURN(Computation computation, Computation::Prepare(engine, decoded));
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

Result<Exchange> OpenPut(const Engine& engine, const v1::PutTensorStreamRequest& first) {
  if (!first.has_header()) return NoHeader();
  const v1::PutTensorRequest& header = first.header();
  LOSSD_ASSIGN_OR_RETURN(Put put, Admit(engine, header, Framing::kStream));
  Exchange exchange;
  if (header.tensor().streamed()) exchange.uploads = {{"tensor", put.memory}};
  exchange.run = [commit = std::move(put.commit)](const Cancellation& cancellation,
                                                  Respond respond) mutable {
    commit(cancellation, [respond = std::move(respond)](const Result<Resident>& resident) mutable {
      respond(PutReply(resident));
    });
  };
  return exchange;
}

RawWriteReactor* ServeRead(const Backend& backend, Context& context, const Result<Engine>& engine,
                           const v1::ReadTensorRequest& request) {
  return SendReply(context, backend.stalls, [&](const Cancellation& cancellation, Respond respond) {
    if (!engine.ok()) return respond(engine.error());
    const auto rows = request.has_rows() ? std::optional(Decode(request.rows())) : std::nullopt;
    Reading::Start(*engine, {FromProto(request.resident()), request.state()}, rows, cancellation,
                   [&backend, respond = std::move(respond)](auto reading) mutable {
                     respond(ReadReply(backend.replies, std::move(reading)));
                   });
  });
}

}  // namespace lossd::server
