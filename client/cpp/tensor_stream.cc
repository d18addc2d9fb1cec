#include "client/cpp/tensor_stream.h"

#include <algorithm>
#include <tuple>

#include "proto/chunks.h"

namespace lossd::client {

TensorStream::TensorStream(const Connection& connection, grpc::ClientContext& context,
                           const std::string& method)
    : connection_(connection),
      context_(context),
      call_(grpc::GenericStub(connection.channel())
                .PrepareCall(&context, "/lossd.v1.LossdService/" + method, &queue_)) {
  call_->StartCall(this);
  Await();
}

TensorStream::~TensorStream() {
  if (is_finished_) return;
  context_.TryCancel();
  std::ignore = Finish();
}

Status TensorStream::Open(const google::protobuf::Message& request,
                          const std::vector<Bytes>& pieces, google::protobuf::Message& response) {
  if (Write(Serialize(request))) Send(pieces);
  return Hear(response);
}

void TensorStream::Tell(const google::protobuf::Message& message) { Write(Serialize(message)); }

Status TensorStream::Hear(google::protobuf::Message& answer) {
  grpc::ByteBuffer first;
  if (!Read(first)) {
    LOSSD_RETURN_IF_ERROR(Finish());
  } else if (Parse(first, answer)) {
    return Ok{};
  }
  return connection_.BadResponse();
}

Status TensorStream::Receive(std::vector<std::span<std::byte>> targets) {
  Progress progress;
  for (const auto& target : targets) progress.total_bytes += std::ssize(target);
  auto next = targets.begin();
  for (grpc::ByteBuffer message; Read(message);) {
    const auto slices = ChunkOf(message);
    if (!slices) return connection_.BadResponse();
    int64_t received = 0;
    for (const grpc::Slice& slice : *slices) {
      received += static_cast<int64_t>(slice.size());
      for (Bytes rest = std::as_bytes(std::span(slice.begin(), slice.size()));
           !rest.empty() && next != targets.end();) {
        const size_t count = std::min(rest.size(), next->size());
        std::copy_n(rest.begin(), count, next->begin());
        rest = rest.subspan(count);
        *next = next->subspan(count);
        if (next->empty()) ++next;
      }
    }
    Advance(progress, received);
  }
  LOSSD_RETURN_IF_ERROR(Finish());
  if (progress.done_bytes != progress.total_bytes) return connection_.BadResponse();
  return Ok{};
}

bool TensorStream::Await() {
  void* tag = nullptr;
  bool ok = false;
  return queue_.Next(&tag, &ok) && ok;
}

bool TensorStream::Write(const grpc::ByteBuffer& message) {
  call_->Write(message, this);
  return Await();
}

bool TensorStream::Read(grpc::ByteBuffer& message) {
  call_->Read(&message, this);
  return Await();
}

// It stops early if the server has refused, which the stream's status then says.
void TensorStream::Send(const std::vector<Bytes>& pieces) {
  Progress progress = {.sending = true};
  for (const Bytes piece : pieces) progress.total_bytes += std::ssize(piece);
  for (Bytes rest : pieces) {
    while (!rest.empty()) {
      const int64_t count = std::min(kChunkBytes, std::ssize(rest));
      // gRPC ends a write, even of a cancelled call, only once the socket is done with its bytes.
      if (!Write(ChunkMessage({rest.first(count)}))) return;
      rest = rest.subspan(count);
      Advance(progress, count);
    }
  }
  call_->WritesDone(this);
  Await();
}

void TensorStream::Advance(Progress& progress, int64_t bytes) const {
  progress.done_bytes += bytes;
  if (connection_.options().on_progress) connection_.options().on_progress(progress);
}

Status TensorStream::Finish() {
  grpc::Status status;
  call_->Finish(&status, this);
  Await();
  is_finished_ = true;
  return connection_.ToStatus(status);
}

}  // namespace lossd::client
