#include "lossd/client.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "client/cpp/messages.h"
#include "client/cpp/streamed_compute.h"
#include "common/macros.h"

namespace lossd {
namespace {

using client::Bytes;
using client::Connection;
using client::Effect;
using client::Stub;

// Larger results are faster in chunks.
constexpr int64_t kStreamedResultBytes = 4 << 20;

int64_t InlineBytes(const std::vector<Call>& calls) {
  int64_t total = 0;
  const auto add = [&](const Argument& argument) {
    if (const auto* tensor = std::get_if<Tensor>(&argument.value))
      total += std::ssize(tensor->bytes);
  };
  for (const Call& call : calls) {
    for (const Argument& argument : call.arguments) add(argument);
    if (call.grad_output) add(*call.grad_output);
  }
  return total;
}

Result<std::vector<CallResult>> ComputeUnary(const Connection& connection,
                                             v1::ComputeRequest& request, Effect effect) {
  request.set_max_result_bytes(kStreamedResultBytes);
  LOSSD_ASSIGN_OR_RETURN(const auto response, connection.Unary(&Stub::Compute, request, effect));
  client::Arrivals arrivals = {connection.allocator()};
  return client::Decode(response, arrivals);
}

std::string KindOf(const std::vector<Call>& calls) {
  return calls.empty() ? ""
                       : absl::StrCat(calls[0].op, " ", calls.size(), " ", calls[0].wrt.size(),
                                      calls[0].keep ? " kept " : " ",
                                      std::bit_width(static_cast<uint64_t>(InlineBytes(calls))));
}

bool NeedsStream(const Result<std::vector<CallResult>>& results) {
  return !results.ok() && results.error().reason() == reason::kLimitExceeded &&
         results.error().violations[0].arguments == std::vector<std::string>{"max_result_bytes"};
}

}  // namespace

Client::Client(const std::string& address, ClientOptions options)
    : state_(std::make_unique<State>(address, std::move(options))) {}
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&&) noexcept = default;
Client::~Client() = default;

Result<ServerInfo> Client::Describe() {
  LOSSD_ASSIGN_OR_RETURN(
      const auto response,
      state_->connection.Unary(&Stub::Describe, v1::DescribeRequest(), Effect::kNone));
  return client::Decode(response);
}

Result<CallResult> Client::Compute(const Call& call) {
  LOSSD_ASSIGN_OR_RETURN(std::vector<CallResult> results, ComputeAll({call}));
  return std::move(results.front());
}

Result<std::vector<CallResult>> Client::ComputeAll(const std::vector<Call>& calls) {
  const Connection& connection = state_->connection;
  const bool keeps =
      std::ranges::any_of(calls, [](const Call& call) { return call.keep.has_value(); });
  const Effect effect = keeps ? Effect::kOnce : Effect::kNone;
  const bool streamed = InlineBytes(calls) > client::kMaxUnaryBytes;
  v1::ComputeRequest request;
  request.set_pool(connection.options().pool);
  request.set_default_device(connection.options().default_device);
  std::vector<Bytes> pieces;
  for (const Call& call : calls) {
    LOSSD_RETURN_IF_ERROR(
        client::Encode(call, state_->lease, streamed ? &pieces : nullptr, *request.add_calls()));
  }
  const std::string kind = KindOf(calls);
  const int64_t expected = state_->result_sizes.Expect(kind);
  const bool is_small = !streamed && expected <= client::kMaxUnaryBytes;
  Result<std::vector<CallResult>> results = std::vector<CallResult>();
  if (is_small) results = ComputeUnary(connection, request, effect);
  if (!is_small || NeedsStream(results)) {
    results = connection.Attempt(effect, [&](grpc::ClientContext& context) {
      return client::ComputeStreamed(connection, context, request, pieces, expected);
    });
  }
  if (results.ok()) state_->result_sizes.Note(kind, client::ResultBytes(*results));
  if (results.ok() && results->size() != calls.size()) return connection.BadResponse();
  return results;
}

}  // namespace lossd
