#include "client/cpp/connection.h"

#include <grpcpp/create_channel.h>

#include <array>

#include "absl/strings/ascii.h"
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

Connection::Stubs MakeStubs(const std::string& address, const std::optional<Tls>& tls) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // Notices a server whose machine has gone, and finds one that is back within a second.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1'000);
  if (tls && !tls->server_name.empty()) arguments.SetSslTargetNameOverride(tls->server_name);
  const auto credentials = tls ? grpc::SslCredentials({tls->ca, tls->key, tls->cert})
                               : grpc::InsecureChannelCredentials();
  const auto channel = grpc::CreateCustomChannel(address, credentials, arguments);
  return {v1::LossdService::NewStub(channel), v1::CheckpointService::NewStub(channel)};
}

}  // namespace

Connection::Connection(const std::string& address, ClientOptions options)
    : address_(address), options_(std::move(options)), stubs_(MakeStubs(address, options_.tls)) {}

void Connection::Prepare(grpc::ClientContext& context, bool with_deadline) const {
  if (!options_.token.empty()) context.AddMetadata("authorization", Authorization(options_.token));
  if (with_deadline && options_.timeout) {
    context.set_deadline(std::chrono::system_clock::now() + *options_.timeout);
  }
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
        "check that lossd is listening there, and that any TLS certificates are trusted.";
  if (code == grpc::DEADLINE_EXCEEDED) violation.fix = "raise the timeout, or send less at once.";
  return violation;
}

Violation Connection::BadResponse() const {
  return {.reason = "INTERNAL", .message = "the response from " + address_ + " is malformed."};
}

void Connection::Advance(Progress& progress, int64_t bytes) const {
  progress.done_bytes += bytes;
  if (options_.on_progress) options_.on_progress(progress);
}

}  // namespace lossd::client
