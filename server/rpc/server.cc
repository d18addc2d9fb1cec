#include "server/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <future>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/rpc/checkpoint_service.h"
#include "server/rpc/inference_service.h"
#include "server/rpc/region_port.h"
#include "server/rpc/request_records.h"
#include "server/rpc/service.h"
#include "server/rpc/training_service.h"

namespace lossd::server {
namespace {

// For the last replies to leave, before a server that stops closes its connections.
constexpr auto kLastWrites = std::chrono::milliseconds(250);

void Configure(grpc::ServerBuilder& builder, const ListenOptions& options) {
  // A message is buffered whole before anything can admit it. Near its quota, gRPC slows the
  // senders down, and then resets their streams.
  builder.SetMaxReceiveMessageSize(static_cast<int>(options.message_limit));
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(options.buffer_limit / 2));
  // What a message inflates to is in no quota, and a health check needs no token.
  for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP})
    builder.SetCompressionAlgorithmSupportStatus(algorithm, false);
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, options.max_connections);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, options.max_streams);
  // A connection that says nothing gives its place up.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS,
                             static_cast<int>(options.stall_timeout.count()));
  // Open requests may go on past it, for as long as they need.
  if (const int64_t age = options.max_connection_age.count(); age > 0) {
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                               static_cast<int>(std::min<int64_t>(age, INT_MAX)));
  }
  // Else a second server would share the port in silence.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Notices a client whose machine has gone, so that its lease ends.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 120'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Nothing serves its counters.
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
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
  GrpcServer(const Engine& engine, const ReplyBuffers& replies, Checkpoints* checkpoints,
             StallWatch::Clock::duration stall_timeout)
      : trainer_(engine.trainer),
        stalls_(stall_timeout),
        lease_streams_(engine.store.leases()),
        services_{MakeService({engine, replies, regions_, stalls_}, lease_streams_),
                  MakeTrainingService(engine.trainer), MakeCheckpointService(checkpoints),
                  MakeInferenceService({engine, replies, regions_, stalls_}, ready_)} {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    ReportUnhealthy();
    lease_streams_.Close();
    region_port_.reset();  // Now, since a successor may take the address during the drain.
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

  bool Listen(const ListenOptions& options, Metrics& metrics) {
    const std::string& address = options.address;
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    Configure(builder, options);
    int port = 0;
    builder.AddListeningPort(
        address, MakeCredentials(options.security, [&metrics] { metrics.CountUnauthenticated(); }),
        &port);
    std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> recorders;
    recorders.push_back(RecordRequests(metrics, presence_));
    builder.experimental().SetInterceptorCreators(std::move(recorders));
    for (const auto& service : services_) builder.RegisterService(service.get());
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return false;
    for (const char* name : {"lossd.v1.LossdService", "lossd.v1.TrainingService",
                             "lossd.v1.CheckpointService", "inference.GRPCInferenceService"})
      server_->GetHealthCheckService()->SetServingStatus(name, true);
    address_ =
        IsUnix(address) ? address : absl::StrCat(address.substr(0, address.rfind(':') + 1), port);
    return true;
  }

  Status ShareMemory(const ListenOptions& options) {
    LOSSD_ASSIGN_OR_RETURN(region_port_, RegionPort::Start(address_, options.security.token,
                                                           options.max_regions, regions_));
    return Ok{};
  }

  const std::string& address() const override { return address_; }

  void ReportUnhealthy() override {
    ready_ = false;
    server_->GetHealthCheckService()->Shutdown();
  }

 private:
  const std::shared_ptr<void> presence_ = std::make_shared<int>();  // Each open request shares it.
  std::atomic<bool> ready_ = true;
  Trainer& trainer_;
  StallWatch stalls_;
  Regions regions_;
  std::unique_ptr<RegionPort> region_port_;
  LeaseStreams lease_streams_;
  const std::unique_ptr<grpc::Service> services_[4];
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

}  // namespace

Result<std::unique_ptr<Server>> Server::Start(const Engine& engine, const ReplyBuffers& replies,
                                              Checkpoints* checkpoints, Metrics& metrics,
                                              const ListenOptions& options) {
  const std::string& address = options.address;
  auto server = std::make_unique<GrpcServer>(engine, replies, checkpoints, options.stall_timeout);
  if ((IsUnix(address) || HasPort(address)) && server->Listen(options, metrics)) {
    if (options.shared_memory) LOSSD_RETURN_IF_ERROR(server->ShareMemory(options));
    return std::unique_ptr<Server>(std::move(server));
  }
  return Violation{
      .reason = reason::kInvalidOption,
      .arguments = {"listen"},
      .message = "cannot listen on " + Quote(address) + ".",
      .fix = "give --listen a HOST:PORT of this machine that is free, or port 0 for any."};
}

}  // namespace lossd::server
