#include "server/rpc/tensor_streams.h"

#include <grpcpp/alarm.h>

#include <algorithm>
#include <deque>
#include <stop_token>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "proto/chunks.h"
#include "server/rpc/status.h"

namespace lossd::server {
namespace {

// Fills tensors, in order, from bytes that may be cut anywhere.
class Receiver {
 public:
  explicit Receiver(const std::vector<Upload>& uploads) {
    for (const Upload& upload : uploads) {
      if (upload.memory.size() > 0) waiting_.push_back(upload);
    }
  }

  Status Take(ByteSpan bytes) {
    while (!bytes.empty()) {
      if (waiting_.empty()) return BadFraming("the stream has more bytes than its header declares");
      const TensorMemory& memory = waiting_.front().memory;
      const int64_t count = std::min(std::ssize(bytes), memory.size() - filled_);
      LOSSD_RETURN_IF_ERROR(memory.Upload(bytes.first(count), filled_));
      bytes = bytes.subspan(count);
      filled_ += count;
      if (filled_ == memory.size()) {
        waiting_.pop_front();
        filled_ = 0;
      }
    }
    return Ok{};
  }

  Status CheckComplete() const {
    if (waiting_.empty()) return Ok{};
    const Upload& upload = waiting_.front();
    Violation violation =
        BadFraming(absl::StrCat("the stream ended after ", filled_, " of the ",
                                upload.memory.size(), " bytes of ", Quote(upload.argument)));
    violation.arguments = {upload.argument};
    return violation;
  }

 private:
  std::deque<Upload> waiting_;
  int64_t filled_ = 0;
};

// Sends a reply, one message at a time, and finishes the call.
template <class Reactor>
class Sender : public Reactor {
 public:
  Sender(grpc::CallbackServerContext& context, StallWatch& stalls)
      : context_(context), stalls_(stalls) {}

  Cancellation cancellation() const { return {stop_.get_token()}; }

  void Send(Result<Reply> reply) {
    if (!reply.ok()) return this->Finish(ToGrpcStatus(reply.error()));
    for (BufferPtr& buffer : reply->downloads) {
      if (buffer->size() > 0) downloads_.push_back(std::move(buffer));
    }
    if (reply->reading != nullptr && reply->reading->size() > 0) reading_ = reply->reading;
    reply->reading.reset();
    buffer_ = std::move(reply->buffer);
    Write(reply->header);
  }

  void OnWriteDone(bool ok) override {
    StopWaiting();
    if (!ok) return this->Finish(grpc::Status::CANCELLED);
    const int64_t whole = reading_ != nullptr ? reading_->size() : downloads_.front()->size();
    const int64_t offset = sent_;
    const int64_t size = std::min(kChunkBytes, whole - offset);
    const bool is_last = offset + size == whole;
    sent_ = is_last ? 0 : offset + size;
    if (const std::shared_ptr<Reading> reading = reading_) {
      return reading->Read(offset, size, cancellation(), [=, this](Result<SharedBytes> chunk) {
        if (is_last) std::exchange(reading_, nullptr)->LetGo();
        WriteChunk(std::move(chunk));
      });
    }
    Result<SharedBytes> chunk =
        downloads_.front()->device->Download(downloads_.front(), offset, size);
    if (is_last) downloads_.pop_front();
    WriteChunk(std::move(chunk));
  }

  void OnCancel() override { stop_.request_stop(); }

  void OnDone() override {
    StopWaiting();
    delete this;
  }

 protected:
  void WaitForClient() { stalls_.Restart(context_); }
  void StopWaiting() { stalls_.Stop(context_); }
  bool IsCancelled() const { return context_.IsCancelled(); }

 private:
  // After a pause of this length, the client no longer holds up steps.
  static constexpr auto kLongestPause = std::chrono::seconds(1);

  void WriteChunk(Result<SharedBytes> chunk) {
    if (!chunk.ok()) return this->Finish(ToGrpcStatus(chunk.error()));
    Write(ChunkMessage(*std::move(chunk)));
  }

  void Write(const grpc::ByteBuffer& message) {
    WaitForClient();
    if (reading_ != nullptr) {
      pause_.emplace().Set(std::chrono::system_clock::now() + kLongestPause,
                           [paused = std::weak_ptr(reading_)](bool has_passed) {
                             if (const auto reading = has_passed ? paused.lock() : nullptr)
                               reading->LetGo();
                           });
    }
    outgoing_ = message;
    if (downloads_.empty() && reading_ == nullptr) {
      this->StartWriteAndFinish(&outgoing_, grpc::WriteOptions(), grpc::Status::OK);
    } else {
      this->StartWrite(&outgoing_);
    }
  }

  grpc::CallbackServerContext& context_;
  StallWatch& stalls_;
  grpc::ByteBuffer outgoing_;
  std::deque<BufferPtr> downloads_;
  std::shared_ptr<Reading> reading_;
  std::optional<grpc::Alarm> pause_;
  Reservation buffer_;
  int64_t sent_ = 0;
  std::stop_source stop_;
};

// Only one read, run or write is ever outstanding, so it needs no lock.
class ExchangeReactor final : public Sender<RawBidiReactor> {
 public:
  ExchangeReactor(grpc::CallbackServerContext& context, StallWatch& stalls, OpenExchange open)
      : Sender(context, stalls), open_(std::move(open)) {
    WaitForClient();
    StartRead(&incoming_);
  }

  void OnReadDone(bool ok) override {
    bytes_this_wait_ += incoming_.Length();
    const bool has_moved_on = !receiver_ || bytes_this_wait_ >= kLeastProgress;
    if (has_moved_on) StopWaiting();
    Status status = ok ? TakeMessage() : CheckComplete();
    incoming_.Clear();
    if (status.ok() && is_announcing_) {
      WaitForClient();
      return StartWrite(&*announcement_);
    }
    if (status.ok() && ok) {
      if (has_moved_on) {
        bytes_this_wait_ = 0;
        WaitForClient();
      }
      return StartRead(&incoming_);
    }
    StopWaiting();
    receiver_.reset();
    auto run = std::exchange(run_, nullptr);
    if (status.ok() && !IsCancelled()) {
      return run(cancellation(), [this](Result<Reply> reply) { Send(std::move(reply)); });
    }
    run = nullptr;  // Frees the request's memory before the client hears back.
    Finish(status.ok() ? grpc::Status::CANCELLED : ToGrpcStatus(status.error()));
  }

  void OnWriteDone(bool ok) override {
    if (!std::exchange(is_announcing_, false) || !ok) return Sender::OnWriteDone(ok);
    StartRead(&incoming_);
  }

 private:
  Status TakeMessage() {
    if (!receiver_) {
      LOSSD_ASSIGN_OR_RETURN(Exchange exchange, open_(incoming_));
      if (exchange.announcement) {
        if (announcement_) return BadFraming("the stream has a second preview");
        announcement_ = std::move(exchange.announcement);
        is_announcing_ = true;
        return Ok{};
      }
      receiver_.emplace(exchange.uploads);
      run_ = std::move(exchange.run);
      return Ok{};
    }
    const std::optional<std::vector<grpc::Slice>> chunk = ChunkOf(incoming_);
    if (!chunk) return BadFraming("a message after the header is not a chunk");
    for (const grpc::Slice& slice : *chunk) {
      LOSSD_RETURN_IF_ERROR(receiver_->Take(std::as_bytes(std::span(slice.begin(), slice.size()))));
    }
    return Ok{};
  }

  Status CheckComplete() const {
    return receiver_ ? receiver_->CheckComplete() : BadFraming("the stream has no header");
  }

  // So that a trickle of tiny chunks cannot hold memory for ever.
  static constexpr size_t kLeastProgress = 64 << 10;

  OpenExchange open_;
  size_t bytes_this_wait_ = 0;
  grpc::ByteBuffer incoming_;
  std::optional<grpc::ByteBuffer> announcement_;
  bool is_announcing_ = false;
  std::optional<Receiver> receiver_;  // From the header on.
  decltype(Exchange::run) run_;
};

}  // namespace

Violation BadFraming(const std::string& problem) {
  return {.reason = reason::kMalformedTensor,
          .message = problem + ".",
          .fix = "send one header, then exactly the bytes of its streamed tensors, in chunks."};
}

RawBidiReactor* ServeExchange(grpc::CallbackServerContext& context, StallWatch& stalls,
                              OpenExchange open) {
  return new ExchangeReactor(context, stalls, std::move(open));
}

RawWriteReactor* SendReply(grpc::CallbackServerContext& context, StallWatch& stalls,
                           absl::FunctionRef<void(const Cancellation&, Respond)> run) {
  auto* const sender = new Sender<RawWriteReactor>(context, stalls);
  run(sender->cancellation(), [sender](Result<Reply> reply) { sender->Send(std::move(reply)); });
  return sender;
}

}  // namespace lossd::server
