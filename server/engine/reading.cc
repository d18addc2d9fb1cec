#include "server/engine/reading.h"

#include <algorithm>
#include <utility>

#include "common/macros.h"
#include "common/text.h"

namespace lossd::server {
namespace {

Result<SharedBytes> CopyOut(const TensorMemory& memory, int64_t offset, int64_t size) {
  LOSSD_ASSIGN_OR_RETURN(SharedBytes piece, memory.Download(offset, size));
  const auto is_viewed = [&](const BufferPtr& buffer) { return piece.owner == buffer; };
  if (std::ranges::none_of(memory.buffers, is_viewed)) return piece;
  const std::shared_ptr<std::byte[]> copy = std::make_unique_for_overwrite<std::byte[]>(size);
  std::ranges::copy(piece.bytes, copy.get());
  return SharedBytes{{copy.get(), piece.bytes.size()}, copy};
}

}  // namespace

void Reading::Start(const Engine& engine, Part part, std::optional<RowRange> rows,
                    const Cancellation& cancellation, Done<std::shared_ptr<Reading>> done) {
  const std::shared_ptr<Reading> reading(new Reading(engine, std::move(part), rows));
  reading->TakeHold(cancellation, [reading, done = std::move(done)](Result<Hold> hold) mutable {
    if (!hold.ok()) return done(std::move(hold).error());
    *hold = {};
    done(reading);
  });
}

void Reading::Read(int64_t offset, int64_t size, const Cancellation& cancellation,
                   Done<SharedBytes> done) {
  offset += skipped_bytes_;
  auto copy = [=, done = std::move(done)](Result<Hold> hold) mutable {
    if (!hold.ok()) return done(std::move(hold).error());
    Result<SharedBytes> piece = CopyOut(hold->memory, offset, size);
    *hold = {};
    done(std::move(piece));
  };
  std::unique_lock lock(mutex_);
  Hold held = hold_;
  lock.unlock();
  if (!held.memory.buffers.empty()) return copy(std::move(held));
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
    Result<TensorMemory> memory = self->device_ == nullptr ? self->FindFirst() : self->FindAgain();
    if (!memory.ok()) return done(std::move(memory).error());
    Hold hold = {*std::move(grant), *std::move(memory)};
    {
      const std::lock_guard lock(self->mutex_);
      self->hold_ = hold;
    }
    done(std::move(hold));
  };
  engine_.store().access().Acquire(Access::Mode::kHoldStill, {part_.resident.name}, cancellation,
                                   std::move(granted));
}

Result<TensorMemory> Reading::FindFirst() {
  LOSSD_ASSIGN_OR_RETURN(const FoundPart found, FindPart(engine_, part_));
  info_ = found.owner->info;
  info_.dtype = found.dtype;
  info_.shape = found.shape;
  if (rows_) {
    LOSSD_RETURN_IF_ERROR(found.CheckRows(*rows_));
    info_.shape[0] = rows_->count;
    skipped_bytes_ = rows_->first * found.RowBytes();
  }
  const std::vector<BufferPtr> pieces = found.memory.Pieces();
  device_ = pieces[0]->device;
  first_pieces_.assign(pieces.begin(), pieces.end());
  return TensorMemory{pieces, /*is_sharded=*/true};
}

// The reason is one after which clients start again by themselves.
Result<TensorMemory> Reading::FindAgain() const {
  const Result<StoredPtr> now =
      engine_.store().Find({info_.name, info_.incarnation, info_.version});
  TensorMemory memory = {.is_sharded = true};
  for (const std::weak_ptr<Buffer>& piece : first_pieces_) memory.buffers.push_back(piece.lock());
  const auto is_kept = [&](const BufferPtr& piece) {
    return std::ranges::count((*now)->Buffers(), piece) > 0;
  };
  if (now.ok() && std::ranges::all_of(memory.buffers, is_kept)) return memory;
  return Violation{
      .reason = Cancellation::kReason,
      .arguments = {"name"},
      .message = Quote(info_.name) + " changed while its download was paused.",
      .fix = "download it again. On a slow link, do so while it is not being trained."};
}

}  // namespace lossd::server
