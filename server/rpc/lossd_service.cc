#include "lossd/v1/service.grpc.pb.h"
#include "proto/convert.h"
#include "server/engine/edits.h"
#include "server/engine/placement.h"
#include "server/rpc/encode.h"
#include "server/rpc/exchanges.h"
#include "server/rpc/put.h"
#include "server/rpc/routes.h"
#include "server/rpc/services.h"
#include "server/rpc/unary_compute.h"

namespace lossd::server {
namespace {

using LossdRoutes = Routes<v1::LossdService>;

constexpr size_t kPageSize = 1000;

void AddComputing(LossdRoutes& routes, const Backend& backend) {
  routes.AddUnary<v1::DescribeRequest, v1::DescribeResponse>(
      "Describe",
      [&](const auto& /*request*/, Unary& call) { call.Succeed(Describe(backend.pools)); },
      Needs::kJob);
  routes.AddUnary<v1::ComputeRequest, v1::ComputeResponse>(
      "Compute", [&](const auto& request, Unary& call) {
        const Result<ComputeRequest> decoded = backend.regions.Decode(request, Framing::kUnary);
        if (!decoded.ok()) return call.Fail(decoded.error());
        ComputeUnary(backend, call, *decoded, [](const auto& results) -> Result<ResponsePtr> {
          auto response = std::make_unique<v1::ComputeResponse>();
          LOSSD_RETURN_IF_ERROR(EncodeInline(results, *response));
          return ResponsePtr(std::move(response));
        });
      });
  routes.AddExchange<v1::ComputeStreamRequest>("ComputeStream",
                                               std::bind_front(OpenCompute, std::cref(backend)));
}

void AddMaking(LossdRoutes& routes) {
  routes.AddUnary<v1::PutTensorRequest, v1::PutTensorResponse>(
      "PutTensor", [](const auto& request, auto& call) {
        Result<Put> put = Admit(call.engine(), request, Framing::kUnary);
        if (!put.ok()) return call.Fail(put.error());
        put->memory = {};
        put->commit(call.cancellation(), WithResident(call));
      });
  routes.AddExchange<v1::PutTensorStreamRequest>("PutTensorStream", OpenPut);
  routes.AddUnary<v1::CreateTensorRequest, v1::CreateTensorResponse>(
      "CreateTensor", [](const auto& request, auto& call) {
        Create(call.engine(), Decode(request), call.cancellation(), WithResident(call));
      });
  routes.AddUnary<v1::MoveTensorRequest, v1::MoveTensorResponse>(
      "MoveTensor", [](const auto& request, auto& call) {
        Move(call.engine(), FromProto(request.resident()),
             {.device = request.device(), .pool = request.pool(), .sharded = request.sharded()},
             call.cancellation(), WithResident(call));
      });
  routes.AddUnary<v1::ReplicateTensorRequest, v1::ReplicateTensorResponse>(
      "ReplicateTensor", [](const auto& request, auto& call) {
        Replicate(call.engine(), FromProto(request.resident()), request.pool(), call.cancellation(),
                  WithResident(call));
      });
  routes.AddUnary<v1::DeleteTensorRequest, v1::DeleteTensorResponse>(
      "DeleteTensor", [](const auto& request, auto& call) {
        call.Answerer()(call.engine().store().Delete(FromProto(request.resident())));
      });
}

void AddEditing(LossdRoutes& routes) {
  routes.AddUnary<v1::CopyTensorRequest, v1::CopyTensorResponse>(
      "CopyTensor", [](const auto& request, auto& call) {
        std::optional<DType> dtype;
        if (request.dtype() != v1::D_TYPE_UNSPECIFIED) dtype = FromProto(request.dtype());
        Copy(call.engine(), {FromProto(request.source()), request.state()}, dtype,
             Decode(request.naming()), call.cancellation(), WithResident(call));
      });
  routes.AddUnary<v1::CastTensorRequest, v1::CastTensorResponse>(
      "CastTensor", [](const auto& request, auto& call) {
        Cast(call.engine(), FromProto(request.resident()), FromProto(request.dtype()),
             call.cancellation(), WithResident(call));
      });
  routes.AddUnary<v1::WriteRowsRequest, v1::WriteRowsResponse>(
      "WriteRows", [](const auto& request, auto& call) {
        std::vector<RowRange> rows;
        for (const v1::Rows& each : request.rows()) rows.push_back(Decode(each));
        WriteRows(call.engine(), Decode(request.target()), rows, FromProto(request.source()),
                  call.cancellation(), WithResident(call));
      });
}

void EncodeStored(const StoredPtr& stored, v1::GetTensorResponse& response) {
  *response.mutable_resident() = ToProto(stored->info);
  response.set_optimizer_steps(stored->optimizer.steps);
  for (const auto& [name, tensor] : stored->optimizer.tensors) response.add_optimizer_state(name);
}

void AddLooking(LossdRoutes& routes, const Backend& backend) {
  routes.AddUnary<v1::GetTensorRequest, v1::GetTensorResponse>(
      "GetTensor", [](const auto& request, auto& call) {
        call.Answerer(EncodeStored)(call.engine().store().Find(FromProto(request.resident())));
      });
  routes.AddServerStream<v1::ReadTensorRequest>("ReadTensor",
                                                std::bind_front(ServeRead, std::cref(backend)));
  routes.AddUnary<v1::ListTensorsRequest, v1::ListTensorsResponse>(
      "ListTensors", [](const auto& request, Unary& call) {
        const auto page =
            call.engine().store().List(request.prefix(), request.page_token(), kPageSize);
        v1::ListTensorsResponse response;
        for (const StoredPtr& stored : page) *response.add_residents() = ToProto(stored->info);
        if (page.size() == kPageSize) response.set_next_page_token(page.back()->info.name);
        call.Succeed(response);
      });
  routes.AddUnary<v1::ChooseDeviceRequest, v1::ChooseDeviceResponse>(
      "ChooseDevice", [&](const auto& request, auto& call) {
        const auto encode = [](const Device* device, auto& out) { out.set_device(device->name()); };
        call.Answerer(encode)(PlaceTensor(backend.pools, Decode(request.placement())));
      });
}

void AddLeases(LossdRoutes& routes, LeaseStreams& streams) {
  routes.AddServerStream<v1::HoldLeaseRequest>(
      "HoldLease",
      [&](Context& /*context*/, const Result<Engine>& engine, const auto& request) {
        return streams.Open(engine, request);
      },
      Needs::kJob);
  routes.AddUnary<v1::ReleaseLeaseRequest, v1::ReleaseLeaseResponse>(
      "ReleaseLease",
      [](const auto& request, Unary& call) {
        call.engine().job->EndLease(request.lease());
        call.Succeed(v1::ReleaseLeaseResponse());
      },
      Needs::kJob);
}

}  // namespace

ServicePtr MakeLossdService(const Backend& backend, LeaseStreams& lease_streams) {
  auto routes = std::make_unique<LossdRoutes>(backend);
  AddComputing(*routes, backend);
  AddMaking(*routes);
  AddEditing(*routes);
  AddLooking(*routes, backend);
  AddLeases(*routes, lease_streams);
  return routes;
}

}  // namespace lossd::server
