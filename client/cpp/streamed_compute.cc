#include "client/cpp/streamed_compute.h"

#include <algorithm>

#include "client/cpp/messages.h"
#include "client/cpp/tensor_stream.h"

namespace lossd::client {
namespace {

// What a tensor takes of a region.
int64_t Padded(Bytes bytes) {
  constexpr int64_t kAlignment = 256;
  return (std::ssize(bytes) + kAlignment - 1) / kAlignment * kAlignment;
}

// Moves the request's streamed tensors, whose bytes are `pieces`, to a region if there is one.
std::shared_ptr<Region> Share(const Connection& connection, const std::vector<Bytes>& pieces,
                              v1::ComputeRequest& request) {
  int64_t total = 0;
  for (const Bytes piece : pieces) total += Padded(piece);
  auto region = total > 0 ? connection.regions().Borrow(total) : nullptr;
  if (region == nullptr) return nullptr;
  auto piece = pieces.begin();
  int64_t offset = 0;
  const auto share = [&](v1::Argument& argument) {
    if (!argument.has_tensor()) return;
    argument.mutable_tensor()->set_streamed(false);
    argument.mutable_tensor()->mutable_shared()->set_region(region->key);
    argument.mutable_tensor()->mutable_shared()->set_offset(offset);
    std::ranges::copy(*piece, region->memory.bytes.begin() + offset);
    offset += Padded(*piece++);
  };
  for (v1::Call& call : *request.mutable_calls()) {
    std::ranges::for_each(*call.mutable_arguments(), share);
    if (call.has_grad_output()) share(*call.mutable_grad_output());
  }
  return region;
}

}  // namespace

Result<std::vector<CallResult>> ComputeStreamed(const Connection& connection,
                                                grpc::ClientContext& context,
                                                const v1::ComputeRequest& request,
                                                const std::vector<Bytes>& pieces,
                                                int64_t result_bytes) {
  v1::ComputeStreamRequest message;
  v1::ComputeRequest& header = *message.mutable_header() = request;
  header.clear_max_result_bytes();
  const auto inputs = Share(connection, pieces, header);
  const auto outputs =
      result_bytes > kMaxUnaryBytes ? connection.regions().Borrow(result_bytes) : nullptr;
  if (outputs != nullptr) header.set_result_region(outputs->key);

  TensorStream stream(connection, context, "ComputeStream");
  v1::ComputeStreamResponse response;
  LOSSD_RETURN_IF_ERROR(
      stream.Open(message, inputs == nullptr ? pieces : std::vector<Bytes>(), response));
  Arrivals arrivals = {connection.allocator(), outputs};
  LOSSD_ASSIGN_OR_RETURN(auto results, Decode(response.header(), arrivals));
  LOSSD_RETURN_IF_ERROR(stream.Receive(arrivals.pending));
  for (const auto& region : {inputs, outputs}) {
    if (region != nullptr) region->is_reusable = true;
  }
  return results;
}

int64_t ResultBytes(const std::vector<CallResult>& results) {
  int64_t total = 0;
  for (const CallResult& result : results) {
    if (result.output) total += Padded(result.output->bytes);
    for (const auto& [name, tensor] : result.gradients) total += Padded(tensor.bytes);
    for (const auto& [name, tensor] : result.extras) total += Padded(tensor.bytes);
  }
  return total;
}

}  // namespace lossd::client
