#include "server/rpc/lease_stream.h"

#include <utility>

#include "server/rpc/status.h"
#include "server/store/store.h"

namespace lossd::server {
namespace {

grpc::Status ShuttingDown() {
  return ToGrpcStatus({{{.reason = reason::kShuttingDown,
                         .message = "the server is shutting down.",
                         .fix = "try again once it is back."}}});
}

class RefusedLease final : public LeaseStreams::Reactor {
 public:
  explicit RefusedLease(const grpc::Status& status) { Finish(status); }
  void OnDone() override { delete this; }
};

}  // namespace

class LeaseStreams::Stream final : public Reactor {
 public:
  Stream(LeaseStreams& owner, std::string lease) : owner_(owner), lease_(std::move(lease)) {
    owner_.leases_.Hold(lease_);
    StartWrite(&response_);
  }

  void OnCancel() override {
    if (owner_.Remove(this)) Finish(grpc::Status::CANCELLED);
  }

  void OnDone() override {
    owner_.leases_.Drop(lease_);
    delete this;
  }

 private:
  LeaseStreams& owner_;
  const std::string lease_;
  const v1::HoldLeaseResponse response_;
};

LeaseStreams::Reactor* LeaseStreams::Open(const std::string& lease) {
  if (const Status status = CheckLeaseId(lease); !status.ok()) {
    return new RefusedLease(ToGrpcStatus(status.error()));
  }
  const std::lock_guard lock(mutex_);
  if (closed_) return new RefusedLease(ShuttingDown());
  return *open_.insert(new Stream(*this, lease)).first;
}

void LeaseStreams::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const std::set<Stream*> streams = std::exchange(open_, {});
  lock.unlock();
  for (Stream* stream : streams) stream->Finish(ShuttingDown());
}

bool LeaseStreams::Remove(Stream* stream) {
  const std::lock_guard lock(mutex_);
  return open_.erase(stream) > 0;
}

}  // namespace lossd::server
