#include "server/rpc/request_records.h"

#include <grpcpp/server_context.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "common/text.h"
#include "google/protobuf/descriptor.h"
#include "server/monitor/logs.h"
#include "server/rpc/backend.h"
#include "server/rpc/status.h"

namespace lossd::server {
namespace {

using Clock = std::chrono::steady_clock;
using Hook = grpc::experimental::InterceptionHookPoints;

constexpr char kIdHeader[] = "x-request-id";
constexpr size_t kMaxIdBytes = 128;

// Empty if the client gave none that can be sent back.
std::string ClientsId(const grpc::ServerContextBase& context) {
  const auto found = context.client_metadata().find(kIdHeader);
  if (found == context.client_metadata().end()) return "";
  const std::string id(found->second.begin(), found->second.end());
  return id.size() <= kMaxIdBytes && std::ranges::all_of(id, absl::ascii_isprint) ? id : "";
}

// gRPC may call it for a stream's reads and writes at once, but each touches its own fields.
class Recorder final : public grpc::experimental::Interceptor {
 public:
  Recorder(Metrics& metrics, grpc::ServerContextBase& context, std::string method, uint64_t number,
           std::shared_ptr<void> presence)
      : presence_(std::move(presence)),
        metrics_(metrics),
        context_(context),
        method_(std::move(method)),
        number_(number) {}

  void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(Hook::PRE_SEND_MESSAGE) && !replying_since_)
      replying_since_ = Clock::now();
    if (batch->QueryInterceptionHookPoint(Hook::PRE_SEND_STATUS)) Record(*batch);
    batch->Proceed();
  }

 private:
  void Record(grpc::experimental::InterceptorBatchMethods& batch) {
    const Clock::time_point now = Clock::now();
    const grpc::Status status = batch.GetSendStatus();
    std::string id = ClientsId(context_);
    if (id.empty()) id = absl::StrFormat("%016x", number_);
    batch.GetSendTrailingMetadata()->emplace(kIdHeader, id);
    // A cancelled stream would pass for one that ended too soon.
    const bool was_cancelled = context_.IsCancelled();
    const std::string reason = was_cancelled ? Cancellation::kReason : ReasonOf(status);
    const Seconds total = now - start_;
    metrics_.ObserveRequest(method_, reason, total, now - replying_since_.value_or(now));
    LogRequest({id, method_, Clip(JobNameOf(context_), 100), peer_, reason,
                was_cancelled ? "" : status.error_message(), total.count()});
  }

  const std::shared_ptr<void> presence_;
  Metrics& metrics_;
  grpc::ServerContextBase& context_;
  const std::string method_;
  const uint64_t number_;
  const std::string peer_ = context_.peer();  // It is unknown once the client has gone.
  const Clock::time_point start_ = Clock::now();
  std::optional<Clock::time_point> replying_since_;
};

class Factory final : public grpc::experimental::ServerInterceptorFactoryInterface {
 public:
  Factory(Metrics& metrics, std::weak_ptr<void> presence)
      : metrics_(metrics), presence_(std::move(presence)) {}

  grpc::experimental::Interceptor* CreateServerInterceptor(
      grpc::experimental::ServerRpcInfo* call) override {
    // A client can ask for any path, and each would be a series of its own.
    std::string path = call->method() != nullptr ? call->method() : "";
    if (!path.starts_with("/lossd.") && !path.starts_with("/inference.")) return nullptr;
    std::ranges::replace(path, '/', '.');
    const auto* const method =
        google::protobuf::DescriptorPool::generated_pool()->FindMethodByName(path.substr(1));
    if (method == nullptr) return nullptr;
    return new Recorder(metrics_, *call->server_context(), std::string(method->name()),
                        next_number_++, presence_.lock());
  }

 private:
  Metrics& metrics_;
  const std::weak_ptr<void> presence_;
  std::atomic<uint64_t> next_number_ = uint64_t{std::random_device()()} << 32;
};

}  // namespace

std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> RecordRequests(
    Metrics& metrics, std::weak_ptr<void> presence) {
  return std::make_unique<Factory>(metrics, std::move(presence));
}

}  // namespace lossd::server
