#include "common/macros.h"
#include "lossd/v1/service.grpc.pb.h"
#include "proto/convert.h"
#include "server/rpc/routes.h"
#include "server/rpc/services.h"

namespace lossd::server {
namespace {

Violation NoDataDir() {
  return {.reason = reason::kInvalidOption,
          .arguments = {"data_dir"},
          .message = "this server keeps no checkpoints.",
          .fix = "start it with --data_dir=FOLDER."};
}

template <class Response>
auto WithCheckpoint(UnaryOf<Response>& call) {
  return call.Answerer([](const Checkpoint& checkpoint, Response& response) {
    *response.mutable_checkpoint() = ToProto(checkpoint);
  });
}

void SaveCheckpoint(Checkpoints& checkpoints, const v1::SaveCheckpointRequest& request,
                    UnaryOf<v1::SaveCheckpointResponse>& call) {
  const SaveOptions options = {.waiting = call.cancellation(), .writing = call.cancellation()};
  const auto save = [options, request](JobCheckpoints& own) -> Result<Checkpoint> {
    LOSSD_RETURN_IF_ERROR(own.job().trainer().CheckHasTrainingOf(request.group()));
    return own.Save(request.name(), options);
  };
  checkpoints.Run(call.engine().job, call.cancellation(), save, WithCheckpoint(call));
}

void RestoreCheckpoint(Checkpoints& checkpoints, const v1::RestoreCheckpointRequest& request,
                       UnaryOf<v1::RestoreCheckpointResponse>& call) {
  const auto restore = [request, cancellation = call.cancellation()](JobCheckpoints& own) {
    return own.RollBack(request.name(), {request.lease(), request.force()}, cancellation);
  };
  checkpoints.Run(call.engine().job, call.cancellation(), restore, WithCheckpoint(call));
}

void ListCheckpoints(Checkpoints& checkpoints, const v1::ListCheckpointsRequest& /*request*/,
                     UnaryOf<v1::ListCheckpointsResponse>& call) {
  const auto encode = [](const std::vector<Checkpoint>& all, auto& response) {
    for (const Checkpoint& each : all) *response.add_checkpoints() = ToProto(each);
  };
  checkpoints.List(call.engine().job->name(), call.Answerer(encode));
}

void DeleteCheckpoint(Checkpoints& checkpoints, const v1::DeleteCheckpointRequest& request,
                      UnaryOf<v1::DeleteCheckpointResponse>& call) {
  const auto discard = [name = request.name()](JobCheckpoints& own) { return own.Discard(name); };
  checkpoints.Run(call.engine().job, call.cancellation(), discard, call.Answerer());
}

template <class Request, class Response>
void AddCheckpointing(Routes<v1::CheckpointService>& routes, const char* method,
                      Checkpoints* checkpoints,
                      void (*handle)(Checkpoints&, const Request&, UnaryOf<Response>&)) {
  const auto serve = [=](const Request& request, UnaryOf<Response>& call) {
    if (checkpoints == nullptr) return call.Fail({{NoDataDir()}});
    handle(*checkpoints, request, call);
  };
  routes.AddUnary<Request, Response>(method, serve, Needs::kJob);
}

}  // namespace

ServicePtr MakeCheckpointService(const Backend& backend, Checkpoints* checkpoints) {
  auto routes = std::make_unique<Routes<v1::CheckpointService>>(backend);
  AddCheckpointing(*routes, "SaveCheckpoint", checkpoints, SaveCheckpoint);
  AddCheckpointing(*routes, "RestoreCheckpoint", checkpoints, RestoreCheckpoint);
  AddCheckpointing(*routes, "ListCheckpoints", checkpoints, ListCheckpoints);
  AddCheckpointing(*routes, "DeleteCheckpoint", checkpoints, DeleteCheckpoint);
  return routes;
}

}  // namespace lossd::server
