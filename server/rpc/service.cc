#include "server/rpc/service.h"

#include "lossd/v1/service.grpc.pb.h"
#include "proto/convert.h"
#include "server/engine/placement.h"
#include "server/rpc/decode.h"
#include "server/rpc/encode.h"
#include "server/rpc/exchanges.h"
#include "server/rpc/put.h"
#include "server/rpc/status.h"
#include "server/rpc/unary.h"
#include "server/rpc/unary_compute.h"

namespace lossd::server {
namespace {

using Generated = v1::LossdService;

// The tensor streams take raw bytes; the rest take messages.
// clang-format off
using ServiceBase =
    Generated::WithRawCallbackMethod_ComputeStream<
    Generated::WithRawCallbackMethod_PutTensorStream<
    Generated::WithRawCallbackMethod_ReadTensor<
    Generated::WithCallbackMethod_Describe<
    Generated::WithCallbackMethod_Compute<
    Generated::WithCallbackMethod_PutTensor<
    Generated::WithCallbackMethod_CreateTensor<
    Generated::WithCallbackMethod_GetTensor<
    Generated::WithCallbackMethod_MoveTensor<
    Generated::WithCallbackMethod_ReplicateTensor<
    Generated::WithCallbackMethod_ListTensors<
    Generated::WithCallbackMethod_DeleteTensor<
    Generated::WithCallbackMethod_ChooseDevice<
    Generated::WithCallbackMethod_HoldLease<
    Generated::WithCallbackMethod_ReleaseLease<
    Generated::Service>>>>>>>>>>>>>>>;
// clang-format on

constexpr size_t kPageSize = 1000;

// AnswerLater, with the resident that `done` gets.
template <class Response, class Start>
Unary* AnswerWithResident(Response* response, Start start) {
  return AnswerLater(
      start, [=](const Resident& resident) { *response->mutable_resident() = ToProto(resident); });
}

class Service final : public ServiceBase {
 public:
  Service(const Backend& backend, LeaseStreams& lease_streams)
      : backend_(backend), lease_streams_(lease_streams) {}

  Unary* Describe(Context* context, const v1::DescribeRequest* /*request*/,
                  v1::DescribeResponse* response) override {
    *response = server::Describe(engine_.pools);
    return Succeed(context);
  }

  Unary* Compute(Context* context, const v1::ComputeRequest* request,
                 v1::ComputeResponse* response) override {
    const Result<ComputeRequest> decoded = backend_.regions.Decode(*request, Framing::kUnary);
    if (!decoded.ok()) return Finish(context->DefaultReactor(), decoded);
    Unary* const reactor = ComputeUnary(backend_, *context, *decoded, [=](const auto& results) {
      return EncodeInline(results, *response);
    });
    Discard(request);
    return reactor;
  }

  RawBidiReactor* ComputeStream(Context* context) override {
    return ServeExchange(*context, backend_.stalls,
                         [this](const auto& bytes) { return OpenCompute(backend_, bytes); });
  }

  Unary* PutTensor(Context* /*context*/, const v1::PutTensorRequest* request,
                   v1::PutTensorResponse* response) override {
    return AnswerWithResident(response, [&](auto done, const Cancellation& cancellation) {
      Result<Put> put = Admit(engine_, *request, Framing::kUnary);
      if (!put.ok()) return done(Result<Resident>(std::move(put).error()));
      put->buffer.reset();
      Discard(request);
      put->commit(cancellation, done);
    });
  }

  RawBidiReactor* PutTensorStream(Context* context) override {
    return ServeExchange(*context, backend_.stalls,
                         [this](const auto& bytes) { return OpenPut(engine_, bytes); });
  }

  Unary* CreateTensor(Context* /*context*/, const v1::CreateTensorRequest* request,
                      v1::CreateTensorResponse* response) override {
    return AnswerWithResident(response, [&](auto done, const Cancellation& cancellation) {
      Create(engine_, Decode(*request), cancellation, done);
    });
  }

  Unary* GetTensor(Context* context, const v1::GetTensorRequest* request,
                   v1::GetTensorResponse* response) override {
    const Result<StoredPtr> stored = engine_.store.Find(FromProto(request->resident()));
    if (stored.ok()) {
      *response->mutable_resident() = ToProto((*stored)->info);
      response->set_optimizer_steps((*stored)->optimizer.steps);
      for (const auto& [name, tensor] : (*stored)->optimizer.tensors)
        response->add_optimizer_state(name);
    }
    return Finish(context->DefaultReactor(), stored);
  }

  RawWriteReactor* ReadTensor(Context* context, const grpc::ByteBuffer* request) override {
    return SendReply(*context, backend_.stalls,
                     [&](Respond respond) { StartRead(backend_, *request, std::move(respond)); });
  }

  Unary* MoveTensor(Context* /*context*/, const v1::MoveTensorRequest* request,
                    v1::MoveTensorResponse* response) override {
    return AnswerWithResident(response, [&](auto done, const Cancellation& cancellation) {
      Move(engine_, FromProto(request->resident()),
           {.device = request->device(), .pool = request->pool()}, cancellation, done);
    });
  }

  Unary* ReplicateTensor(Context* /*context*/, const v1::ReplicateTensorRequest* request,
                         v1::ReplicateTensorResponse* response) override {
    return AnswerWithResident(response, [&](auto done, const Cancellation& cancellation) {
      Replicate(engine_, FromProto(request->resident()), request->pool(), cancellation, done);
    });
  }

  Unary* ListTensors(Context* context, const v1::ListTensorsRequest* request,
                     v1::ListTensorsResponse* response) override {
    const auto page = engine_.store.List(request->prefix(), request->page_token(), kPageSize);
    for (const StoredPtr& stored : page) *response->add_residents() = ToProto(stored->info);
    if (page.size() == kPageSize) response->set_next_page_token(page.back()->info.name);
    return Succeed(context);
  }

  Unary* DeleteTensor(Context* context, const v1::DeleteTensorRequest* request,
                      v1::DeleteTensorResponse* /*response*/) override {
    return Finish(context->DefaultReactor(), engine_.store.Delete(FromProto(request->resident())));
  }

  Unary* ChooseDevice(Context* context, const v1::ChooseDeviceRequest* request,
                      v1::ChooseDeviceResponse* response) override {
    const Result<Device*> device = PlaceTensor(engine_.pools, Decode(request->placement()));
    if (device.ok()) response->set_device((*device)->name());
    return Finish(context->DefaultReactor(), device);
  }

  LeaseStreams::Reactor* HoldLease(Context* /*context*/,
                                   const v1::HoldLeaseRequest* request) override {
    return lease_streams_.Open(request->lease());
  }

  Unary* ReleaseLease(Context* context, const v1::ReleaseLeaseRequest* request,
                      v1::ReleaseLeaseResponse* /*response*/) override {
    engine_.store.DeleteLeased(request->lease());
    return Succeed(context);
  }

 private:
  const Backend backend_;
  const Engine& engine_ = backend_.engine;
  LeaseStreams& lease_streams_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeService(const Backend& backend, LeaseStreams& lease_streams) {
  return std::make_unique<Service>(backend, lease_streams);
}

}  // namespace lossd::server
