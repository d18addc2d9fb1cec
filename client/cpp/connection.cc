#include "client/cpp/connection.h"

#include <grpcpp/create_channel.h>

#include <array>
#include <cstdlib>
#include <random>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/address.h"
#include "common/names.h"
#include "google/rpc/status.pb.h"

namespace lossd::client {
namespace {

// By their numbers.
constexpr std::array kCodeNames = {
    "OK",        "CANCELLED",      "UNKNOWN",           "INVALID_ARGUMENT",   "DEADLINE_EXCEEDED",
    "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION",
    "ABORTED",   "OUT_OF_RANGE",   "UNIMPLEMENTED",     "INTERNAL",           "UNAVAILABLE",
    "DATA_LOSS", "UNAUTHENTICATED"};

// gRPC would log a header that it cannot send, and abort. This way the server refuses the token.
std::string Authorization(const std::string& token) {
  const std::string word(absl::StripAsciiWhitespace(token));
  return std::ranges::all_of(word, absl::ascii_isprint) ? "Bearer " + word : "Bearer";
}

constexpr int64_t kMostResultBytesKept = 1 << 30;

// Any longer one is none, so that no deadline overflows.
constexpr auto kLongestTimeout = std::chrono::days(365);

constexpr std::array kRetrySeconds = {0.1, 0.1, 0.2, 0.4};
// About 30 seconds, for which DNS may go on naming servers that have gone.
constexpr size_t kBalancingRetries = 64;
constexpr size_t kTurnedAwayRetries = 24;  // About 12 seconds.
// Health checks take a server out of the rotation as soon as it is told to stop.
constexpr char kBalancing[] =
    R"({"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}})";

// gRPC's own failures. A server that stops resets its streams.
bool IsLostOnTheWay(const std::string& why) {
  return why == "UNAVAILABLE" || why == "CANCELLED" || why == "RESOURCE_EXHAUSTED";
}

// A server closes new connections while it has --max_connections. Nothing was sent on them.
bool WasTurnedAway(const Error& error) {
  const auto says = [&](const char* words) {
    return absl::StrContains(error.violations[0].message, words);
  };
  return error.reason() == "UNAVAILABLE" && says("failed to connect") &&
         (says("Socket closed") || says("reset by peer") || says("Broken pipe"));
}

// HTTP/2's "enhance your calm", with which a server whose buffers are full resets any stream.
bool WasResetForRoom(const Error& error) {
  return error.reason() == "RESOURCE_EXHAUSTED" &&
         absl::StrContains(error.violations[0].message, "RST_STREAM with error code 11");
}

size_t MostRetries(const Error& error, Effect effect, bool balances) {
  const std::string& why = error.reason();
  if (balances &&
      (why == "UNAVAILABLE" || why == reason::kDeviceFailed || why == reason::kShuttingDown))
    return kBalancingRetries;
  if (WasTurnedAway(error) || (WasResetForRoom(error) && effect != Effect::kOnce))
    return kTurnedAwayRetries;
  if (why == reason::kOverloaded) return SIZE_MAX;
  return effect != Effect::kOnce && IsLostOnTheWay(why) ? kRetrySeconds.size() : 0;
}

bool IsList(const std::string& address) {
  return !address.starts_with("unix") && address.find(',') != std::string::npos;
}

// gRPC's name for a list of addresses in numbers.
std::string TargetOf(const std::string& address) {
  if (!IsList(address) || address.starts_with("ipv")) return address;
  return (address.starts_with('[') ? "ipv6:" : "ipv4:") + absl::StrReplaceAll(address, {{" ", ""}});
}

ClientOptions Settled(ClientOptions options, const std::string& address) {
  options.balance |= IsList(address);
  const char* const job = std::getenv("LOSSD_JOB");  // NOLINT(concurrency-mt-unsafe)
  if (!options.job && job != nullptr) options.job = std::string(absl::StripAsciiWhitespace(job));
  if (options.timeout > kLongestTimeout) options.timeout.reset();
  return options;
}

std::shared_ptr<grpc::Channel> MakeChannel(const std::string& address,
                                           const ClientOptions& options) {
  const std::optional<Tls>& tls = options.tls;
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // Notices a server whose machine has gone.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Finds one that is back before a request's retries are spent.
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  // Or a new client would fail while another of the process waits to connect again.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A proxy's loopback is not ours, and it takes one address at a time.
  if (IsLocalAddress(address) || IsWildcardAddress(address) || IsList(address))
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (options.balance) {
    arguments.SetServiceConfigJSON(kBalancing);
    arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1'000);
  }
  if (tls && !tls->server_name.empty()) arguments.SetSslTargetNameOverride(tls->server_name);
  const auto credentials = tls ? grpc::SslCredentials({tls->ca, tls->key, tls->cert})
                               : grpc::InsecureChannelCredentials();
  return grpc::CreateCustomChannel(TargetOf(address), credentials, arguments);
}

}  // namespace

Connection::Connection(const std::string& address, ClientOptions options)
    : address_(address),
      options_(Settled(std::move(options), address)),
      job_check_(options_.job ? CheckJobName(*options_.job) : Ok{}),
      channel_(MakeChannel(address, options_)),
      stubs_(v1::LossdService::NewStub(channel_), v1::CheckpointService::NewStub(channel_),
             v1::JobService::NewStub(channel_)),
      regions_(std::make_shared<Regions>(address, Authorization(options_.token))),
      allocator_(std::make_shared<HostAllocator>(kMostResultBytesKept)) {}

void Connection::AddHeaders(grpc::ClientContext& context) const {
  if (options_.job && job_check_.ok()) context.AddMetadata(kJobHeader, *options_.job);
  if (!options_.token.empty()) context.AddMetadata("authorization", Authorization(options_.token));
}

Status Connection::ToStatus(const grpc::Status& status) const {
  if (status.ok()) return Ok{};
  google::rpc::Status rich;
  if (rich.ParseFromString(status.error_details())) {
    for (const google::protobuf::Any& any : rich.details()) {
      v1::ErrorDetail detail;
      if (any.UnpackTo(&detail) && detail.violations_size() > 0) return FromProto(detail);
    }
  }
  const size_t code = status.error_code();
  Violation violation = {
      .reason = code < kCodeNames.size() ? kCodeNames[code] : "UNKNOWN",
      .message = "the request to " + address_ + " failed: " + status.error_message()};
  if (code == grpc::UNAVAILABLE)
    violation.fix =
        "check that lossd is listening there, below its --max_connections, and that both "
        "sides use TLS, with trusted certificates, or neither does.";
  if (IsList(address_) && status.error_message().find("Failed to create") != std::string::npos) {
    violation.reason = reason::kInvalidValue;
    violation.fix = "list the servers as IP:PORT, in numbers; or give one DNS name, and balance.";
  }
  if (code == grpc::RESOURCE_EXHAUSTED)
    violation.fix = "send it again, or raise the server's --buffer_limit or --message_limit.";
  if (code == grpc::CANCELLED)
    violation.fix = "send it again: the server has stopped, or waited past its --stall_timeout.";
  if (code == grpc::DEADLINE_EXCEEDED) violation.fix = "raise the timeout, or send less at once.";
  return violation;
}

Status Connection::CheckOneServer() const {
  if (!options_.balance) return Ok{};
  return Violation{
      .reason = reason::kInvalidOption,
      .arguments = {"balance"},
      .message =
          "this client balances over several servers, and the request is about the state of one.",
      .fix = "connect to one server for it; or give them all the tensors, with --load."};
}

bool Connection::PauseToRetry(const Error& error, Effect effect, size_t retries,
                              Deadline deadline) const {
  if (retries >= MostRetries(error, effect, options_.balance)) return false;
  // At random, so that clients which were refused together do not return together.
  std::random_device random;
  const double jitter = std::uniform_real_distribution(1.0, 1.5)(random);
  const std::chrono::duration<double> pause(
      kRetrySeconds[std::min(retries, kRetrySeconds.size() - 1)] * jitter);
  if (pause >= deadline - Deadline::clock::now()) return false;
  std::this_thread::sleep_for(pause);
  return true;
}

Violation Connection::BadResponse() const {
  return {.reason = "INTERNAL", .message = "the response from " + address_ + " is malformed."};
}

}  // namespace lossd::client
