// Between the client's types and the wire's.

#ifndef LOSSD_CLIENT_CPP_MESSAGES_H_
#define LOSSD_CLIENT_CPP_MESSAGES_H_

#include <vector>

#include "client/cpp/lease.h"
#include "client/cpp/streaming_kinds.h"

namespace lossd {

struct Client::State {
  State(const std::string& address, ClientOptions options)
      : connection(address, std::move(options)), lease(connection) {}

  client::Connection connection;
  client::Lease lease;
  client::StreamingKinds streaming_kinds;
};

namespace client {

v1::Naming Encode(const ResidentName& name, Lease& lease);

// For bytes that travel apart. The server could not tell: a surplus in one tensor and a lack in the
// next would shift them.
Status CheckSize(const std::string& name, const Tensor& tensor);

// With `streamed`, a tensor's bytes are added to it, and not to the message.
Status Encode(const std::string& name, const Tensor& tensor, std::vector<Bytes>* streamed,
              v1::Tensor& proto);

// An argument whose bytes have yet to be given their way.
struct Outgoing {
  int64_t size() const { return ByteCount(tensor->dtype, tensor->shape); }

  std::string name;
  const Tensor* tensor;
  const CudaContext* gpu;  // Null for the host.
  CudaContext::Stream stream;
};

// Marks the call's tensors as streamed, and adds them to `outgoing`, in the order of the stream.
Status Encode(const Call& call, Lease& lease, std::vector<Outgoing>& outgoing, v1::Call& proto);

// Where the tensors of a response go.
struct Arrivals {
  HostAllocator& allocator;
  std::shared_ptr<Region> region;             // Shared tensors stay in it, and keep it.
  std::vector<std::span<std::byte>> pending;  // Of those whose bytes have yet to arrive.
};

// A pending tensor.
Result<Tensor> Allocate(DType dtype, Shape shape, Arrivals& arrivals);

Result<std::vector<CallResult>> Decode(const v1::ComputeResponse& response, Arrivals& arrivals);
ServerInfo Decode(const v1::DescribeResponse& response);

}  // namespace client
}  // namespace lossd

#endif  // LOSSD_CLIENT_CPP_MESSAGES_H_
