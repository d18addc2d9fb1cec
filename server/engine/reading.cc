#include "server/engine/reading.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::server {
namespace {

Result<SharedBytes> CopyOut(const BufferPtr& buffer, int64_t offset, int64_t size) {
  LOSSD_ASSIGN_OR_RETURN(SharedBytes piece, buffer->device->Download(buffer, offset, size));
  if (piece.owner != buffer) return piece;
  const std::shared_ptr<std::byte[]> copy = std::make_unique_for_overwrite<std::byte[]>(size);
  std::ranges::copy(piece.bytes, copy.get());
  return SharedBytes{{copy.get(), piece.bytes.size()}, copy};
}

}  // namespace

void Reading::Start(const Engine& engine, Part part, const Cancellation& cancellation,
                    Done<std::shared_ptr<Reading>> done) {
  const std::shared_ptr<Reading> reading(new Reading(engine, std::move(part)));
  reading->TakeHold(cancellation, [reading, done = std::move(done)](Result<Hold> hold) mutable {
    if (!hold.ok()) return done(std::move(hold).error());
    *hold = {};
    done(reading);
  });
}

void Reading::Read(int64_t offset, int64_t size, const Cancellation& cancellation,
                   Done<SharedBytes> done) {
  auto copy = [=, done = std::move(done)](Result<Hold> hold) mutable {
    if (!hold.ok()) return done(std::move(hold).error());
    Result<SharedBytes> piece = CopyOut(hold->buffer, offset, size);
    *hold = {};
    done(std::move(piece));
  };
  std::unique_lock lock(mutex_);
  Hold held = hold_;
  lock.unlock();
  if (held.buffer != nullptr) return copy(std::move(held));
  TakeHold(cancellation, std::move(copy));
}

void Reading::LetGo() {
  Hold dropped;  // After the lock, since steps start then.
  const std::lock_guard lock(mutex_);
  std::swap(dropped, hold_);
}

void Reading::TakeHold(const Cancellation& cancellation, Done<Hold> done) {
  auto granted = [self = shared_from_this(),
                  done = std::move(done)](Result<Access::Grant> grant) mutable {
    if (!grant.ok()) return done(std::move(grant).error());
    Result<BufferPtr> buffer = self->device_ == nullptr ? self->FindFirst() : self->FindAgain();
    if (!buffer.ok()) return done(std::move(buffer).error());
    Hold hold = {*std::move(grant), *std::move(buffer)};
    {
      const std::lock_guard lock(self->mutex_);
      self->hold_ = hold;
    }
    done(std::move(hold));
  };
  engine_.store().access().Acquire(Access::Mode::kHoldStill, {part_.resident.name}, cancellation,
                                   std::move(granted));
}

Result<BufferPtr> Reading::FindFirst() {
  LOSSD_ASSIGN_OR_RETURN(const StoredPtr stored, engine_.store().Find(part_.resident));
  info_ = stored->info;
  BufferPtr buffer = stored->Readable();
  if (!part_.state.empty()) {
    const auto found = stored->optimizer.tensors.find(part_.state);
    if (found == stored->optimizer.tensors.end()) {
      return Violation{.reason = reason::kTensorNotFound,
                       .arguments = {"state"},
                       .message = absl::StrCat(Quote(info_.name), " has no optimizer state ",
                                               Quote(part_.state), "."),
                       .fix = "ask GetTensor which it has; its first step makes them."};
    }
    info_.dtype = DType::kFloat32;
    info_.shape = found->second.shape;
    buffer = found->second.buffer;
  }
  device_ = buffer->device;
  first_buffer_ = buffer;
  return buffer;
}

// The reason is one after which clients start again by themselves.
Result<BufferPtr> Reading::FindAgain() const {
  const Result<StoredPtr> now =
      engine_.store().Find({info_.name, info_.incarnation, info_.version});
  BufferPtr buffer = first_buffer_.lock();
  if (now.ok() && std::ranges::count((*now)->Buffers(), buffer) > 0) return buffer;
  return Violation{
      .reason = Cancellation::kReason,
      .arguments = {"name"},
      .message = Quote(info_.name) + " changed while its download was paused.",
      .fix = "download it again. On a slow link, do so while it is not being trained."};
}

}  // namespace lossd::server
