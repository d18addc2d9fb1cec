#include "server/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/address.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/rpc/peer_owner.h"
#include "server/rpc/region_port.h"
#include "server/rpc/request_records.h"
#include "server/rpc/services.h"

namespace lossd::server {
namespace {

// For the last replies to leave, before a server that stops closes its connections.
constexpr auto kLastWrites = std::chrono::milliseconds(250);

void Configure(grpc::ServerBuilder& builder, const ListenOptions& options) {
  // A message is buffered whole before anything can admit it. At its quota, gRPC resets streams.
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

// gRPC would take its place without a word.
bool IsLiveSocket(const std::string& address) {
  const std::optional<sockaddr_un> name = UnixSocketOf(address);
  const Descriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!name) return false;
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&*name), sizeof(*name)) == 0 ||
         errno == EAGAIN || errno == EACCES;
}

class GrpcServer final : public Server {
 public:
  GrpcServer(const Served& served, const ListenOptions& options)
      : listen_(SplitAddress(options.address).value_or(HostAndPort())),
        checks_peers_(options.security.own_user_only && !IsUnix(options.address)),
        stalls_(options.stall_timeout),
        backend_{served.pools,
                 served.jobs,
                 served.max_queued_calls,
                 &served.metrics,
                 served.replies,
                 regions_,
                 stalls_,
                 std::bind_front(&GrpcServer::CheckPeer, this)},
        services_{MakeLossdService(backend_, lease_streams_), MakeTrainingService(backend_),
                  MakeCheckpointService(backend_, served.checkpoints),
                  MakeJobService(backend_, served.checkpoints),
                  MakeInferenceService(backend_, ready_)} {}

  ~GrpcServer() override {
    while (server_ != nullptr && !Stop(kDrainTime)) {
    }
  }

  bool Stop(std::chrono::milliseconds patience) override {
    if (!stopped_.valid()) {
      ReportUnhealthy();
      lease_streams_.Close();
      region_port_.reset();  // Now, since a successor may take the address during the drain.
      backend_.jobs.Close();
      stopped_ = std::async(std::launch::async, [this] {
        server_->Shutdown(std::chrono::system_clock::now() + kDrainTime);
      });
    }
    // gRPC would also wait for health watches, and for idle clients that do not answer its goodbye.
    bool was_idle = false;
    for (; patience.count() > 0; patience -= kLastWrites) {
      if (stopped_.wait_for(kLastWrites) == std::future_status::ready) return true;
      const bool is_idle = presence_.use_count() == 1;
      if (is_idle && was_idle) grpc_server_cancel_all_calls(server_->c_server());
      was_idle = is_idle;
    }
    return false;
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
    port_ = port;
    port_.notify_all();
    for (const char* name :
         {"lossd.v1.LossdService", "lossd.v1.TrainingService", "lossd.v1.CheckpointService",
          "lossd.v1.JobService", "inference.GRPCInferenceService"})
      server_->GetHealthCheckService()->SetServingStatus(name, true);
    address_ =
        IsUnix(address) ? address : absl::StrCat(address.substr(0, address.rfind(':') + 1), port);
    return true;
  }

  Status ShareMemory(const ListenOptions& options) {
    LOSSD_ASSIGN_OR_RETURN(region_port_,
                           RegionPort::Start(address_, options.security.token, options.max_regions,
                                             backend_.pools, regions_));
    return Ok{};
  }

  const std::string& address() const override { return address_; }

  void ReportUnhealthy() override {
    ready_ = false;
    server_->GetHealthCheckService()->Shutdown();
  }

 private:
  Status CheckPeer(const Context& context) {
    if (!checks_peers_) return Ok{};
    port_.wait(0);  // A request can come before gRPC has said which port it took.
    return peer_owners_.CheckIsOurs(context.peer(), listen_.host, port_);
  }

  const HostAndPort listen_;
  const bool checks_peers_;
  std::atomic<int> port_ = 0;
  PeerOwners peer_owners_;
  const std::shared_ptr<void> presence_ = std::make_shared<int>();  // Each open request shares it.
  std::atomic<bool> ready_ = true;
  StallWatch stalls_;
  Regions regions_;
  std::unique_ptr<RegionPort> region_port_;
  LeaseStreams lease_streams_;
  const Backend backend_;
  const ServicePtr services_[5];
  std::unique_ptr<grpc::Server> server_;
  std::future<void> stopped_;
  std::string address_;
};

Violation CannotListen(const std::string& address, const std::string& why, const std::string& fix) {
  return {.reason = reason::kInvalidOption,
          .arguments = {"listen"},
          .message = "cannot listen on " + Quote(address) + why + ".",
          .fix = fix};
}

}  // namespace

Result<std::unique_ptr<Server>> Server::Start(const Served& served, const ListenOptions& options) {
  const std::string& address = options.address;
  if (IsLiveSocket(address)) {
    return CannotListen(address, ", since another server is listening there",
                        "stop that one, or give --listen another path.");
  }
  // A unix socket's mode decides who may connect.
  const mode_t usual_mask = umask(0077);
  if (!options.security.own_user_only) umask(usual_mask);
  const absl::Cleanup unmask = [usual_mask] { umask(usual_mask); };

  auto server = std::make_unique<GrpcServer>(served, options);
  // gRPC would take a missing port for 443, and wrap a large one around.
  if ((IsUnix(address) || SplitAddress(address)) && server->Listen(options, served.metrics)) {
    if (options.shared_memory) LOSSD_RETURN_IF_ERROR(server->ShareMemory(options));
    return std::unique_ptr<Server>(std::move(server));
  }
  return CannotListen(address, "",
                      "give --listen a HOST:PORT of this machine that is free, or port 0 for any.");
}

}  // namespace lossd::server
