#ifndef LOSSD_CLIENT_CPP_TENSOR_STREAM_H_
#define LOSSD_CLIENT_CPP_TENSOR_STREAM_H_

#include <grpcpp/generic/generic_stub.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/connection.h"

namespace lossd::client {

// One call of an RPC that carries tensors, as raw bytes: so a chunk is not copied on its way out,
// and once on its way in. Each step waits.
class TensorStream {
 public:
  TensorStream(const Connection& connection, grpc::ClientContext& context,
               const std::string& method);
  TensorStream(const TensorStream&) = delete;
  TensorStream& operator=(const TensorStream&) = delete;
  ~TensorStream();

  // A message before the request, and its answer. If the first fails, the second says why.
  void Tell(const google::protobuf::Message& message);
  Status Hear(google::protobuf::Message& answer);

  // Sends `request` and `pieces`, and reads the first message of the answer. The pieces must
  // outlive the stream.
  Status Open(const google::protobuf::Message& request, const std::vector<Bytes>& pieces,
              google::protobuf::Message& response);

  // Reads chunks into `targets` until the stream ends.
  Status Receive(std::vector<std::span<std::byte>> targets);

 private:
  bool Await();
  bool Write(const grpc::ByteBuffer& message);
  bool Read(grpc::ByteBuffer& message);
  void Send(const std::vector<Bytes>& pieces);
  void Advance(Progress& progress, int64_t bytes) const;
  Status Finish();

  const Connection& connection_;
  grpc::ClientContext& context_;
  grpc::CompletionQueue queue_;
  const std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  bool is_finished_ = false;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_CPP_TENSOR_STREAM_H_
