#include "server/rpc/lease_stream.h"

#include <utility>

#include "common/text.h"
#include "proto/chunks.h"
#include "server/rpc/status.h"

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
  Stream(LeaseStreams& owner, JobPtr job, const v1::HoldLeaseRequest& request)
      : owner_(owner), job_(std::move(job)), lease_(request.lease()) {
    job_->leases().Hold(lease_,
                        request.client().empty() ? "a client" : Clip(request.client(), 100));
    StartWrite(&response_);
  }

  void OnCancel() override {
    if (owner_.Remove(this)) Finish(grpc::Status::CANCELLED);
  }

  void OnDone() override {
    job_->leases().Drop(lease_);
    delete this;
  }

 private:
  LeaseStreams& owner_;
  const JobPtr job_;
  const std::string lease_;
  const grpc::ByteBuffer response_ = Serialize(v1::HoldLeaseResponse());
};

LeaseStreams::Reactor* LeaseStreams::Open(const Result<Engine>& engine,
                                          const v1::HoldLeaseRequest& request) {
  if (const Status status = engine.ok() ? CheckLeaseId(request.lease()) : engine.error();
      !status.ok()) {
    return new RefusedLease(ToGrpcStatus(status.error()));
  }
  const std::lock_guard lock(mutex_);
  if (closed_) return new RefusedLease(ShuttingDown());
  return *open_.insert(new Stream(*this, engine->job, request)).first;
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
