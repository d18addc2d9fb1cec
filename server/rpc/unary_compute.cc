#include "server/rpc/unary_compute.h"

#include <utility>

#include "server/engine/computation.h"

namespace lossd::server {

namespace {

// As for any result that is too large for one message, so that our clients turn to a stream.
Error BlamingTheReply(Error error) {
  if (error.reason() == reason::kOutOfMemory) {
    error.violations[0].reason = reason::kLimitExceeded;
    error.violations[0].arguments = {"max_result_bytes"};
  }
  return error;
}

}  // namespace

void ComputeUnary(const Backend& backend, Unary& call, const ComputeRequest& request,
                  EncodeResults encode) {
  Result<Computation> computation = Computation::Prepare(call.engine(), request);
  if (!computation.ok()) return call.Fail(computation.error());
  // The results are copied into a message, and again when that is serialized.
  Result<Reservation> buffer =
      backend.replies.Reserve(computation->first_device(), 2 * computation->ResultBytes());
  if (!buffer.ok()) return call.Fail(BlamingTheReply(std::move(buffer).error()));
  call.HoldBuffer(*std::move(buffer));

  auto done = [&call, encode = std::move(encode)](Result<std::vector<CallResult>> results) mutable {
    if (!results.ok()) return call.Fail(results.error());
    // Moving out frees the results before the client hears back.
    const Result<ResponsePtr> response = encode(*std::move(results));
    response.ok() ? call.Succeed(**response) : call.Fail(response.error());
  };
  (*std::move(computation)).Run(call.cancellation(), std::move(done));
}

}  // namespace lossd::server
