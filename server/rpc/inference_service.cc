#include <utility>

#include "inference/inference.grpc.pb.h"
#include "server/rpc/inference/infer.h"
#include "server/rpc/inference/models.h"
#include "server/rpc/routes.h"
#include "server/rpc/services.h"
#include "server/rpc/unary_compute.h"

namespace lossd::server {
namespace {

using InferenceRoutes = Routes<inference::GRPCInferenceService>;

// For a method that fill(request, response) answers at once.
template <class Request, class Response, class Fill>
void AddQuestion(InferenceRoutes& routes, const char* method, Fill fill) {
  const auto serve = [fill](const Request& request, Unary& call) {
    Response response;
    const Status filled = fill(request, response);
    filled.ok() ? call.Succeed(response) : call.Fail(filled.error());
  };
  routes.AddUnary<Request, Response>(method, serve, Needs::kJob);
}

void ServeInfer(const Backend& backend, const inference::ModelInferRequest& request, Unary& call) {
  Result<Inference> inference = Decode(request);
  if (!inference.ok()) return call.Fail(inference.error());
  auto response = std::make_unique<inference::ModelInferResponse>();
  response->set_model_name(request.model_name());
  response->set_model_version(ModelVersion());
  response->set_id(request.id());
  auto encode = [response = std::move(response), outputs = std::move(inference->outputs)](
                    const auto& results) mutable -> Result<ResponsePtr> {
    LOSSD_RETURN_IF_ERROR(Encode(results.front(), outputs, *response));
    return ResponsePtr(std::move(response));
  };
  ComputeUnary(backend, call, inference->request, std::move(encode));
}

}  // namespace

ServicePtr MakeInferenceService(const Backend& backend, const std::atomic<bool>& ready) {
  auto routes = std::make_unique<InferenceRoutes>(backend);
  AddQuestion<inference::ServerLiveRequest, inference::ServerLiveResponse>(
      *routes, "ServerLive", [](const auto& /*request*/, auto& response) {
        response.set_live(true);
        return Ok{};
      });
  AddQuestion<inference::ServerReadyRequest, inference::ServerReadyResponse>(
      *routes, "ServerReady", [&](const auto& /*request*/, auto& response) {
        response.set_ready(ready);
        return Ok{};
      });
  AddQuestion<inference::ServerMetadataRequest, inference::ServerMetadataResponse>(
      *routes, "ServerMetadata", [](const auto& /*request*/, auto& response) {
        response.set_name("lossd");
        response.set_version(LOSSD_VERSION);
        return Ok{};
      });
  AddQuestion<inference::ModelReadyRequest, inference::ModelReadyResponse>(
      *routes, "ModelReady", [&](const auto& request, auto& response) {
        response.set_ready(ready && FindModel(request.name(), request.version()).ok());
        return Ok{};
      });
  AddQuestion<inference::ModelMetadataRequest, inference::ModelMetadataResponse>(
      *routes, "ModelMetadata", [](const auto& request, auto& response) -> Status {
        LOSSD_ASSIGN_OR_RETURN(const Op* const op, FindModel(request.name(), request.version()));
        response = MetadataOf(*op);
        return Ok{};
      });
  AddQuestion<inference::ModelConfigRequest, inference::ModelConfigResponse>(
      *routes, "ModelConfig", [](const auto& request, auto& response) -> Status {
        LOSSD_ASSIGN_OR_RETURN(const Op* const op, FindModel(request.name(), request.version()));
        *response.mutable_config() = ConfigOf(*op);
        return Ok{};
      });
  routes->AddUnary<inference::ModelInferRequest, inference::ModelInferResponse>(
      "ModelInfer", std::bind_front(ServeInfer, std::cref(backend)));
  return routes;
}

}  // namespace lossd::server
