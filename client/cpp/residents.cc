// The Client's requests about residents.

#include "client/cpp/gpu_tensors.h"
#include "client/cpp/messages.h"
#include "client/cpp/tensor_stream.h"
#include "common/macros.h"

namespace lossd {
namespace {

using client::Effect;
using client::Stub;

template <class Request>
Request About(const ResidentRef& ref) {
  Request request;
  *request.mutable_resident() = ToProto(ref);
  return request;
}

template <class Response>
Result<Resident> ResidentOf(Result<Response> response) {
  if (!response.ok()) return std::move(response).error();
  return FromProto(response->resident());
}

// Only an incarnation keeps a second request from acting on a server that has restarted.
Effect EffectOn(const ResidentRef& ref) {
  return ref.incarnation.empty() ? Effect::kOnce : Effect::kRepeatable;
}

v1::Placement PlacementOf(const ClientOptions& options, const std::string& device, bool sharded) {
  v1::Placement placement;
  placement.set_sharded(sharded);
  placement.set_device(device);
  placement.set_default_device(options.default_device);
  placement.set_pool(options.pool);
  return placement;
}

}  // namespace

Result<Resident> Client::Put(const ResidentName& name, const Tensor& tensor,
                             const std::string& device, bool sharded) {
  const client::Connection& connection = state_->connection;
  LOSSD_ASSIGN_OR_RETURN(const Tensor on_host,
                         client::OnHost("tensor", tensor, nullptr, connection.allocator()));
  const bool streamed = std::ssize(on_host.bytes) > client::kMaxUnaryBytes;
  v1::PutTensorStreamRequest message;
  v1::PutTensorRequest& request = *message.mutable_header();
  *request.mutable_naming() = client::Encode(name, state_->lease);
  *request.mutable_placement() = PlacementOf(connection.options(), device, sharded);
  std::vector<client::Bytes> pieces;
  LOSSD_RETURN_IF_ERROR(
      client::Encode("tensor", on_host, streamed ? &pieces : nullptr, *request.mutable_tensor()));
  if (!streamed) return ResidentOf(connection.Unary(&Stub::PutTensor, request, Effect::kOnce));

  return connection.Attempt(Effect::kOnce, [&](grpc::ClientContext& context) -> Result<Resident> {
    client::TensorStream stream(connection, context, "PutTensorStream");
    v1::PutTensorStreamResponse response;
    LOSSD_RETURN_IF_ERROR(stream.Open(message, pieces, response));
    LOSSD_RETURN_IF_ERROR(stream.Receive({}));
    return FromProto(response.header().resident());
  });
}

Result<Resident> Client::Create(const ResidentName& name, DType dtype, const Shape& shape,
                                const Initializer& initializer, const std::string& device,
                                bool sharded) {
  v1::CreateTensorRequest request;
  *request.mutable_naming() = client::Encode(name, state_->lease);
  *request.mutable_placement() = PlacementOf(state_->connection.options(), device, sharded);
  request.set_dtype(ToProto(dtype));
  Assign(request.mutable_shape(), shape);
  request.set_init(initializer.name);
  *request.mutable_options() = ToProto(initializer.options);
  request.set_seed(initializer.seed);
  return ResidentOf(state_->connection.Unary(&Stub::CreateTensor, request, Effect::kOnce));
}

Result<Resident> Client::Get(const ResidentRef& ref) {
  return ResidentOf(
      state_->connection.Unary(&Stub::GetTensor, About<v1::GetTensorRequest>(ref), Effect::kNone));
}

Result<Tensor> Client::Read(const ResidentRef& ref) {
  const client::Connection& connection = state_->connection;
  return connection.Attempt(Effect::kNone, [&](grpc::ClientContext& context) -> Result<Tensor> {
    client::TensorStream stream(connection, context, "ReadTensor");
    v1::ReadTensorResponse response;
    LOSSD_RETURN_IF_ERROR(stream.Open(About<v1::ReadTensorRequest>(ref), {}, response));
    const Resident resident = FromProto(response.header());
    client::Arrivals arrivals = {connection.allocator()};
    LOSSD_ASSIGN_OR_RETURN(Tensor tensor,
                           client::Allocate(resident.dtype, resident.shape, arrivals));
    LOSSD_RETURN_IF_ERROR(stream.Receive(arrivals.pending));
    return tensor;
  });
}

Result<Resident> Client::Move(const ResidentRef& ref, const std::string& device) {
  auto request = About<v1::MoveTensorRequest>(ref);
  request.set_device(device);
  request.set_pool(state_->connection.options().pool);
  return ResidentOf(state_->connection.Unary(&Stub::MoveTensor, request, EffectOn(ref)));
}

Result<Resident> Client::Replicate(const ResidentRef& ref, const std::string& pool) {
  auto request = About<v1::ReplicateTensorRequest>(ref);
  request.set_pool(pool.empty() ? state_->connection.options().pool : pool);
  return ResidentOf(state_->connection.Unary(&Stub::ReplicateTensor, request, EffectOn(ref)));
}

Result<Resident> Client::Shard(const ResidentRef& ref, const std::string& pool) {
  auto request = About<v1::MoveTensorRequest>(ref);
  request.set_sharded(true);
  request.set_pool(pool.empty() ? state_->connection.options().pool : pool);
  return ResidentOf(state_->connection.Unary(&Stub::MoveTensor, request, EffectOn(ref)));
}

Result<std::vector<Resident>> Client::List(const std::string& prefix) {
  v1::ListTensorsRequest request;
  request.set_prefix(prefix);
  std::vector<Resident> residents;
  do {
    LOSSD_ASSIGN_OR_RETURN(const auto page,
                           state_->connection.Unary(&Stub::ListTensors, request, Effect::kNone));
    for (const v1::Resident& resident : page.residents()) residents.push_back(FromProto(resident));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return residents;
}

Status Client::Delete(const ResidentRef& ref) {
  LOSSD_RETURN_IF_ERROR(state_->connection.Unary(
      &Stub::DeleteTensor, About<v1::DeleteTensorRequest>(ref), Effect::kOnce));
  return Ok{};
}

}  // namespace lossd
