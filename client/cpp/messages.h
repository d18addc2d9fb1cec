// Between the client's types and the wire's.

#ifndef LOSSD_CLIENT_CPP_MESSAGES_H_
#define LOSSD_CLIENT_CPP_MESSAGES_H_

#include <vector>

#include "client/cpp/lease.h"
#include "client/cpp/result_sizes.h"

namespace lossd {

struct Client::State {
  State(const std::string& address, ClientOptions options)
      : connection(address, std::move(options)), lease(connection) {}

  client::Connection connection;
  client::Lease lease;
  client::ResultSizes result_sizes;
};

namespace client {

v1::Naming Encode(const ResidentName& name, Lease& lease);

// With `streamed`, a tensor's bytes are added to it, and not to the message.
Status Encode(const std::string& name, const Tensor& tensor, std::vector<Bytes>* streamed,
              v1::Tensor& proto);
Status Encode(const Call& call, Lease& lease, std::vector<Bytes>* streamed, v1::Call& proto);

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
