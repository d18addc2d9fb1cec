#include "client/cpp/lease.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>

#include "absl/strings/str_format.h"
#include "common/text.h"

namespace lossd::client {
namespace {

constexpr auto kReconnectDelay = std::chrono::milliseconds(200);
constexpr auto kReleaseTimeout = std::chrono::seconds(2);

std::string NewId() {
  std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

std::string DescribeThisProcess() {
  std::array<char, 256> host = {};
  gethostname(host.data(), host.size() - 1);
  return Clip(
      absl::StrFormat("%s (pid %d on %s)", program_invocation_short_name, getpid(), host.data()),
      100);
}

}  // namespace

Lease::Lease(const Connection& connection) : connection_(connection), id_(NewId()) {}

Lease::~Lease() {
  if (!holder_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    if (open_call_ != nullptr) open_call_->TryCancel();
  }
  stop_asked_.notify_one();
  holder_.join();

  grpc::ClientContext context;
  connection_.AddHeaders(context);
  context.set_deadline(std::chrono::system_clock::now() + kReleaseTimeout);
  v1::ReleaseLeaseRequest request;
  request.set_lease(id_);
  v1::ReleaseLeaseResponse response;
  // If this fails, the lease runs out by itself.
  connection_.stub().ReleaseLease(&context, request, &response).IgnoreError();
}

const std::string& Lease::Id() {
  const std::lock_guard lock(mutex_);
  // A client that balances goes on to refuse the request.
  if (!holder_.joinable() && connection_.CheckOneServer().ok())
    holder_ = std::thread([this] { Hold(); });
  return id_;
}

void Lease::Hold() {
  v1::HoldLeaseRequest request;
  request.set_lease(id_);
  request.set_client(DescribeThisProcess());
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    grpc::ClientContext context;
    connection_.AddHeaders(context);
    context.set_wait_for_ready(true);
    open_call_ = &context;
    lock.unlock();
    const auto stream = connection_.stub().HoldLease(&context, request);
    for (v1::HoldLeaseResponse response; stream->Read(&response);) {
    }
    stream->Finish().IgnoreError();
    lock.lock();
    open_call_ = nullptr;
    stop_asked_.wait_for(lock, kReconnectDelay, [this] { return stopping_; });
  }
}

}  // namespace lossd::client
