#include "lossd/v1/service.grpc.pb.h"
#include "proto/convert.h"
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

void EncodeTicket(const Ticket& ticket, v1::JoinGroupResponse& response) {
  response.set_group(ticket.group);
  response.set_steps(ticket.step);
  response.set_epoch(ticket.epoch);
}

}  // namespace

ServicePtr MakeTrainingService(const Backend& backend) {
  auto routes = std::make_unique<Routes<v1::TrainingService>>(backend);
  routes->AddUnary<v1::JoinGroupRequest, v1::JoinGroupResponse>("JoinGroup", [](const auto& request,
                                                                                auto& call) {
    call.engine().trainer().Join(Decode(request), call.cancellation(), call.Answerer(EncodeTicket));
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
  routes->AddUnary<v1::BarrierRequest, v1::BarrierResponse>(
      "Barrier", [](const auto& request, auto& call) {
        ServeArrival(request, std::nullopt, call, [](const Outcome& outcome, auto& response) {
          response.mutable_norms()->insert(outcome.norms.begin(), outcome.norms.end());
        });
      });
  routes->AddUnary<v1::StepRequest, v1::StepResponse>("Step", [](const auto& request, auto& call) {
    ServeArrival(request, Decode(request), call,
                 [](const Outcome& outcome, auto& response) { response.set_steps(outcome.steps); });
  });
  routes->AddUnary<v1::ResetOptimizerStateRequest, v1::ResetOptimizerStateResponse>(
      "ResetOptimizerState", [](const auto& request, auto& call) {
        call.engine().trainer().ResetState(FromProto(request.resident()), request.steps(),
                                           ToVector(request.keep()), call.cancellation(),
                                           call.Answerer());
      });
  return routes;
}

}  // namespace lossd::server
