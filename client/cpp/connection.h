#ifndef LOSSD_CLIENT_CPP_CONNECTION_H_
#define LOSSD_CLIENT_CPP_CONNECTION_H_

#include <grpcpp/channel.h>

#include <algorithm>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "client/cpp/regions.h"
#include "common/host_allocator.h"
#include "common/macros.h"
#include "lossd/client.h"
#include "lossd/v1/service.grpc.pb.h"
#include "proto/convert.h"

namespace lossd::client {

// Tensors of more bytes than this, in all, are streamed.
inline constexpr int64_t kMaxUnaryBytes = 1 << 20;

using Bytes = std::span<const std::byte>;
using Stub = v1::LossdService::Stub;
using CheckpointStub = v1::CheckpointService::Stub;
using JobStub = v1::JobService::Stub;

// What a request does to its server, which decides where and how often it may be sent.
enum class Effect : uint8_t {
  kNone,
  kRepeatable,  // It is for one server, but a second one would do no harm, even after a restart.
  kOnce,        // A second one would fail, or undo what came between.
};

// A channel, and how a request is sent on it and sent again. Thread-safe.
class Connection {
 public:
  using Stubs =
      std::tuple<std::unique_ptr<Stub>, std::unique_ptr<CheckpointStub>, std::unique_ptr<JobStub>>;

  Connection(const std::string& address, ClientOptions options);

  const ClientOptions& options() const { return options_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  Regions& regions() const { return *regions_; }
  HostAllocator& allocator() const { return *allocator_; }
  Stub& stub() const { return *std::get<0>(stubs_); }

  void AddHeaders(grpc::ClientContext& context) const;

  Status ToStatus(const grpc::Status& status) const;

  // Fails if the client balances.
  Status CheckOneServer() const;

  // Calls send(context) until its Result is a success, or a failure that is not safe to retry.
  template <class SendOnce>
  auto Attempt(Effect effect, SendOnce send) const
      -> std::invoke_result_t<SendOnce, grpc::ClientContext&> {
    LOSSD_RETURN_IF_ERROR(job_check_);
    if (effect != Effect::kNone) LOSSD_RETURN_IF_ERROR(CheckOneServer());
    const Deadline deadline =
        options_.timeout ? Deadline::clock::now() + *options_.timeout : Deadline::max();
    for (size_t retries = 0;; ++retries) {
      grpc::ClientContext context;
      AddHeaders(context);
      context.set_deadline(deadline);
      auto result = send(context);
      if (result.ok() || !PauseToRetry(result.error(), effect, retries, deadline)) return result;
    }
  }

  template <class AnyStub, class Request, class Response>
  Result<Response> Unary(grpc::Status (AnyStub::*method)(grpc::ClientContext*, const Request&,
                                                         Response*),
                         const Request& request, Effect effect) const {
    return Attempt(effect, [&](grpc::ClientContext& context) -> Result<Response> {
      Response response;
      AnyStub& stub = *std::get<std::unique_ptr<AnyStub>>(stubs_);
      LOSSD_RETURN_IF_ERROR(ToStatus((stub.*method)(&context, request, &response)));
      return response;
    });
  }

  // For a response that breaks the protocol.
  Violation BadResponse() const;

 private:
  using Deadline = std::chrono::system_clock::time_point;

  bool PauseToRetry(const Error& error, Effect effect, size_t retries, Deadline deadline) const;

  const std::string address_;
  const ClientOptions options_;
  const Status job_check_;
  const std::shared_ptr<grpc::Channel> channel_;
  const Stubs stubs_;
  const std::shared_ptr<Regions> regions_;
  const std::shared_ptr<HostAllocator> allocator_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_CPP_CONNECTION_H_
