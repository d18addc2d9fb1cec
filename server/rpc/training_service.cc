#include "lossd/v1/service.grpc.pb.h"
#include "proto/convert.h"
#include "server/engine/held_gradients.h"
#include "server/rpc/decode.h"
#include "server/rpc/routes.h"
#include "server/rpc/services.h"

namespace lossd::server {
namespace {

template <class Request, class Call, class Encode>
void ServeArrival(const Request& request, const std::optional<Hyperparameters>& step, Call& call,
                  Encode encode) {
  call.engine().trainer().Arrive(Decode(request.ticket()), step, request.timeout_seconds(),
                                 {call.Answerer(encode), call.cancellation()});
}

void EncodeJoined(const Joined& joined, v1::JoinGroupResponse& response) {
  response.set_group(joined.ticket.group);
  response.set_steps(joined.ticket.step);
  response.set_epoch(joined.ticket.epoch);
  response.set_recorded_steps(joined.recorded_steps);
}

void EncodeStep(const Outcome& outcome, v1::StepResponse& response) {
  response.set_steps(outcome.steps);
  response.mutable_norms()->insert(outcome.norms.begin(), outcome.norms.end());
  for (const auto& [name, state] : outcome.updated) {
    v1::StateSummary& summary = (*response.mutable_updated())[name];
    summary.set_steps(state.steps);
    summary.mutable_tensors()->Add(state.tensors.begin(), state.tensors.end());
  }
}

void EncodeSetAside(const std::vector<Resident>& residents,
                    v1::LoadOptimizerStateResponse& response) {
  for (const Resident& resident : residents) *response.add_set_aside() = ToProto(resident);
}

}  // namespace

ServicePtr MakeTrainingService(const Backend& backend) {
  auto routes = std::make_unique<Routes<v1::TrainingService>>(backend);
  routes->AddUnary<v1::JoinGroupRequest, v1::JoinGroupResponse>("JoinGroup", [](const auto& request,
                                                                                auto& call) {
    call.engine().trainer().Join(Decode(request), call.cancellation(), call.Answerer(EncodeJoined));
  });
  routes->AddUnary<v1::LeaveGroupRequest, v1::LeaveGroupResponse>(
      "LeaveGroup", [](const auto& request, auto& call) {
        call.engine().trainer().Leave(FromProto(request.resident()), call.cancellation(),
                                      call.Answerer());
      });
  routes->AddUnary<v1::ZeroGradRequest, v1::ZeroGradResponse>(
      "ZeroGrad", [](const auto& request, auto& call) {
        call.Answerer()(call.engine().trainer().ZeroGrad(Decode(request.ticket()),
                                                         ToVector(request.parameters())));
      });
  routes->AddUnary<v1::ScaleGradRequest, v1::ScaleGradResponse>(
      "ScaleGrad", [](const auto& request, auto& call) {
        ScaleGradients(call.engine(), Decode(request.ticket()),
                       {request.factors().begin(), request.factors().end()}, call.cancellation(),
                       call.Answerer());
      });
  routes->AddUnary<v1::CopyGradRequest, v1::CopyGradResponse>(
      "CopyGrad", [](const auto& request, auto& call) {
        CopyGradient(call.engine(), Decode(request.ticket()), FromProto(request.parameter()),
                     Decode(request.naming()), call.cancellation(), WithResident(call));
      });
  routes->AddUnary<v1::BarrierRequest, v1::BarrierResponse>(
      "Barrier", [](const auto& request, auto& call) {
        ServeArrival(request, std::nullopt, call, [](const Outcome& outcome, auto& response) {
          response.mutable_norms()->insert(outcome.norms.begin(), outcome.norms.end());
        });
      });
  routes->AddUnary<v1::StepRequest, v1::StepResponse>("Step", [](const auto& request, auto& call) {
    ServeArrival(request, Decode(request), call, EncodeStep);
  });
  routes->AddUnary<v1::LoadOptimizerStateRequest, v1::LoadOptimizerStateResponse>(
      "LoadOptimizerState", [](const auto& request, auto& call) {
        LoadOptimizerState(call.engine(), Decode(request), call.cancellation(),
                           call.Answerer(EncodeSetAside));
      });
  return routes;
}

}  // namespace lossd::server
