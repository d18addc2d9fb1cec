#include "lossd/client.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "client/cpp/gpu_tensors.h"
#include "client/cpp/messages.h"
#include "client/cpp/streamed_compute.h"
#include "common/macros.h"

namespace lossd {
namespace {

using client::Connection;
using client::Effect;
using client::Stub;

// Larger results are faster in chunks.
constexpr int64_t kStreamedResultBytes = 4 << 20;
// Of CUDA tensors. More are better shared than copied through the host, though that takes a stream.
constexpr int64_t kMaxUnaryGpuBytes = 64 << 10;

template <class Counts>
int64_t OutgoingBytes(const client::Draft& draft, Counts counts) {
  int64_t total = 0;
  for (const client::Outgoing& each : draft.outgoing)
    total = std::min(kTooLarge, total + (counts(each) ? each.size() : 0));
  return total;
}

Result<std::vector<CallResult>> ComputeUnary(const Connection& connection,
                                             const client::Draft& draft, Effect effect) {
  LOSSD_ASSIGN_OR_RETURN(v1::ComputeRequest request, client::WholeRequest(connection, draft));
  request.set_max_result_bytes(draft.result_gpu != nullptr ? kMaxUnaryGpuBytes
                                                           : kStreamedResultBytes);
  LOSSD_ASSIGN_OR_RETURN(const auto response, connection.Unary(&Stub::Compute, request, effect));
  client::Arrivals arrivals = {connection.allocator()};
  return client::Decode(response, arrivals);
}

std::string KindOf(const std::vector<Call>& calls, int64_t input_bytes) {
  return calls.empty()
             ? ""
             : absl::StrCat(calls[0].op, " ", calls.size(), " ", calls[0].wrt.size(),
                            calls[0].keep ? " kept " : " ", calls[0].results_on ? "gpu " : "",
                            std::bit_width(static_cast<uint64_t>(input_bytes)));
}

// Brings each tensor to where its call wants it. Returns their bytes.
Result<int64_t> Deliver(const Connection& connection, const Call& call, CallResult& result) {
  LOSSD_ASSIGN_OR_RETURN(const CudaContext* const gpu, client::ResultGpuOf(call));
  int64_t total = 0;
  const auto deliver = [&](const std::string& name, Tensor& tensor) -> Status {
    total += ByteCount(tensor.dtype, tensor.shape);
    if (gpu == nullptr && tensor.gpu_address == nullptr) return Ok{};
    LOSSD_ASSIGN_OR_RETURN(tensor, client::On(gpu, name, tensor, connection.allocator()));
    return Ok{};
  };
  if (result.output) LOSSD_RETURN_IF_ERROR(deliver("output", *result.output));
  for (auto& [name, tensor] : result.gradients) LOSSD_RETURN_IF_ERROR(deliver(name, tensor));
  for (auto& [name, tensor] : result.extras) LOSSD_RETURN_IF_ERROR(deliver(name, tensor));
  return total;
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
  client::Regions& regions = connection.regions();
  client::Draft draft;
  draft.request.set_pool(connection.options().pool);
  draft.request.set_default_device(connection.options().default_device);
  for (const Call& call : calls) {
    LOSSD_RETURN_IF_ERROR(
        client::Encode(call, state_->lease, draft.outgoing, *draft.request.add_calls()));
    LOSSD_ASSIGN_OR_RETURN(const CudaContext* const gpu, client::ResultGpuOf(call));
    if (draft.result_gpu == nullptr && gpu != nullptr && regions.AreOffered(gpu))
      draft.result_gpu = gpu;
  }
  const int64_t input_bytes = OutgoingBytes(draft, [](const client::Outgoing&) { return true; });
  const int64_t gpu_bytes = OutgoingBytes(draft, [&](const client::Outgoing& each) {
    return each.gpu != nullptr && regions.AreOffered(each.gpu);
  });
  const std::string kind = KindOf(calls, input_bytes);
  const bool is_small = input_bytes <= client::kMaxUnaryBytes && gpu_bytes <= kMaxUnaryGpuBytes &&
                        !state_->streaming_kinds.Has(kind);
  Result<std::vector<CallResult>> results = std::vector<CallResult>();
  if (is_small) results = ComputeUnary(connection, draft, effect);
  if (!is_small || NeedsStream(results)) {
    results = connection.Attempt(effect, [&](grpc::ClientContext& context) {
      return client::ComputeStreamed(connection, context, draft);
    });
  }
  LOSSD_RETURN_IF_ERROR(results);
  if (results->size() != calls.size()) return connection.BadResponse();
  int64_t result_bytes = 0;
  for (size_t i = 0; i < calls.size(); ++i) {
    LOSSD_ASSIGN_OR_RETURN(const int64_t bytes, Deliver(connection, calls[i], (*results)[i]));
    result_bytes += bytes;
  }
  state_->streaming_kinds.Note(
      kind,
      result_bytes > (draft.result_gpu != nullptr ? kMaxUnaryGpuBytes : client::kMaxUnaryBytes));
  return results;
}

}  // namespace lossd
