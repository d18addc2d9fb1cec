#include "server/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <future>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/rpc/checkpoint_service.h"
#include "server/rpc/request_records.h"
#include "server/rpc/service.h"
#include "server/rpc/training_service.h"

namespace lossd::server {
namespace {

// A message is buffered whole before anything can admit it. Larger tensors come in chunks.
constexpr int kMaxMessageBytes = 16 << 20;

// For the last replies to leave, before a server that stops closes its connections.
constexpr auto kLastWrites = std::chrono::milliseconds(250);

void Configure(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // Else a second server would share the port in silence.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Notices a client whose machine has gone, so that its lease ends.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 120'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Lets clients ping too.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
}

bool IsUnix(const std::string& address) { return address.starts_with("unix:"); }

// gRPC would take a missing port for 443, and wrap a large one around.
bool HasPort(const std::string& address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  return colon != std::string::npos && absl::SimpleAtoi(address.substr(colon + 1), &port) &&
         port <= UINT16_MAX;
}

class GrpcServer final : public Server {
 public:
  GrpcServer(const Engine& engine, Checkpoints* checkpoints,
             StallWatch::Clock::duration stall_timeout)
      : trainer_(engine.trainer),
        stalls_(stall_timeout),
        lease_streams_(engine.store.leases()),
        services_{MakeService(engine, lease_streams_, stalls_), MakeTrainingService(engine.trainer),
                  MakeCheckpointService(checkpoints)} {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    ReportUnhealthy();
    lease_streams_.Close();
    trainer_.Close();
    const std::future<void> stopped = std::async(std::launch::async, [this] {
      server_->Shutdown(std::chrono::system_clock::now() + kDrainTime);
    });
    // gRPC would also wait for health watches, and for idle clients that do not answer its goodbye.
    bool was_idle = false;
    while (stopped.wait_for(kLastWrites) == std::future_status::timeout) {
      const bool is_idle = presence_.use_count() == 1;
      if (is_idle && was_idle) grpc_server_cancel_all_calls(server_->c_server());
      was_idle = is_idle;
    }
  }

  bool Listen(const std::string& address, const Security& security, Metrics& metrics) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    Configure(builder);
    int port = 0;
    builder.AddListeningPort(
        address, MakeCredentials(security, [&metrics] { metrics.CountUnauthenticated(); }), &port);
    std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> recorders;
    recorders.push_back(RecordRequests(metrics, presence_));
    builder.experimental().SetInterceptorCreators(std::move(recorders));
    for (const auto& service : services_) builder.RegisterService(service.get());
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return false;
    for (const char* name : {"Lossd", "Training", "Checkpoint"})
      server_->GetHealthCheckService()->SetServingStatus(absl::StrCat("lossd.v1.", name, "Service"),
                                                         true);
    address_ =
        IsUnix(address) ? address : absl::StrCat(address.substr(0, address.rfind(':') + 1), port);
    return true;
  }

  const std::string& address() const override { return address_; }

  void ReportUnhealthy() override { server_->GetHealthCheckService()->Shutdown(); }

 private:
  const std::shared_ptr<void> presence_ = std::make_shared<int>();  // Each open request shares it.
  Trainer& trainer_;
  StallWatch stalls_;
  LeaseStreams lease_streams_;
  const std::unique_ptr<grpc::Service> services_[3];
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

}  // namespace

Result<std::unique_ptr<Server>> Server::Start(const Engine& engine, Checkpoints* checkpoints,
                                              Metrics& metrics, const ListenOptions& options) {
  // Never matched by a shutdown, in which gRPC would wait up to 10 seconds for a poller of its own.
  grpc_init();
  const std::string& address = options.address;
  auto server = std::make_unique<GrpcServer>(engine, checkpoints, options.stall_timeout);
  if ((IsUnix(address) || HasPort(address)) && server->Listen(address, options.security, metrics)) {
    return std::unique_ptr<Server>(std::move(server));
  }
  return Violation{
      .reason = reason::kInvalidOption,
      .arguments = {"listen"},
      .message = "cannot listen on " + Quote(address) + ".",
      .fix = "give --listen a HOST:PORT of this machine that is free, or port 0 for any."};
}

}  // namespace lossd::server
