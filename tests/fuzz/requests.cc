// Requests, from their bytes to their results. An input's first byte says which kind it is.

#include <chrono>
#include <future>
#include <stop_token>

#include "absl/log/globals.h"
#include "common/macros.h"
#include "proto/chunks.h"
#include "proto/convert.h"
#include "server/rpc/decode.h"
#include "server/rpc/encode.h"
#include "server/rpc/inference/infer.h"
#include "server/rpc/regions.h"
#include "server/rpc/status.h"
#include "tests/fuzz/message_mutator.h"
#include "tests/fuzz/request_seeds.h"
#include "tests/support/test_engine.h"

namespace lossd::fuzz {
namespace {

using server::Framing;
using server::TestEngine;
using Results = Result<std::vector<server::CallResult>>;

enum Kind : char { kCompute = 'c', kInfer = 'i', kCreate = 'n', kPut = 'p', kChunk = 'b' };

constexpr int64_t kMemoryLimit = 2 << 20;

TestEngine& Engine() {
  static TestEngine engine(server::CpuDevices({.threads = 1, .memory_limit = kMemoryLimit}),
                           "cpu:0,cpu:1");
  return engine;
}

// A small request may rightly ask for hours of work, which a cancellation must end.
Results Compute(const server::ComputeRequest& request) {
  LOSSD_ASSIGN_OR_RETURN(auto computation,
                         server::Computation::Prepare(Engine().engine(), request));
  std::promise<Results> promise;
  std::future<Results> results = promise.get_future();
  std::stop_source stop;
  std::move(computation)
      .Run({stop.get_token()}, [promise = std::move(promise)](Results done) mutable {
        promise.set_value(std::move(done));
      });
  if (results.wait_for(std::chrono::milliseconds(200)) == std::future_status::timeout)
    stop.request_stop();
  return results.get();
}

Status Serve(const v1::ComputeRequest& request) {
  // As a stream's header, it is only admitted.
  std::ignore =
      server::Computation::Prepare(Engine().engine(), server::Decode(request, Framing::kStream));
  const auto memory = std::make_shared<std::vector<std::byte>>(100'000);
  server::Regions regions;
  regions.Add("table", {*memory, memory});
  LOSSD_ASSIGN_OR_RETURN(const auto decoded, regions.Decode(request, Framing::kUnary));
  LOSSD_ASSIGN_OR_RETURN(const auto results, Compute(decoded));
  v1::ComputeResponse response;
  LOSSD_RETURN_IF_ERROR(server::EncodeInline(results, response));
  Require(response.results_size() == request.calls_size(), "each call has a result");
  return Ok{};
}

Status Serve(const inference::ModelInferRequest& request) {
  LOSSD_ASSIGN_OR_RETURN(const server::Inference inference, server::Decode(request));
  LOSSD_ASSIGN_OR_RETURN(const auto results, Compute(inference.request));
  inference::ModelInferResponse response;
  LOSSD_RETURN_IF_ERROR(server::Encode(results.front(), inference.outputs, response));
  Require(response.outputs_size() > 0, "an inference has an output");
  return Ok{};
}

Status Serve(const v1::CreateTensorRequest& request) {
  LOSSD_RETURN_IF_ERROR(Engine().Create(server::Decode(request)));
  return Ok{};
}

Status Serve(const v1::PutTensorRequest& request) {
  LOSSD_RETURN_IF_ERROR(Engine().Put(server::Decode(request.naming()),
                                     server::Decode(request.tensor(), Framing::kUnary),
                                     server::Decode(request.placement())));
  return Ok{};
}

void CheckRefusal(const Error& error) {
  for (const Violation& violation : error.violations) {
    Require(!violation.message.empty(), "a violation has a message");
    Require(!violation.fix.empty() || violation.reason == server::Cancellation::kReason,
            "a violation has a fix");
  }
  const grpc::Status status = server::ToGrpcStatus(error);
  Require(server::ReasonOf(status) == error.reason(), "a client can read the details");
  Require(status.error_message().size() + status.error_details().size() * 4 / 3 < 8000,
          "the error fits a trailer");
}

template <class Request>
bool Check(const Request& request) {
  Require(Engine().Create({{"table"}, {"cpu:0"}, DType::kFloat32, {5, 3}}).ok(),
          "the engine still works");
  const Status status = Serve(request);
  if (!status.ok()) CheckRefusal(status.error());
  for (server::StoredPtr& stored : Engine().store().List("", "", SIZE_MAX))
    Require(Engine().store().Delete(std::exchange(stored, nullptr)->info.ref()).ok(),
            "a resident can be deleted");
  for (const server::Device* device : Engine().engine().pools.all().devices)
    Require(device->memory().usage().used == 0 && device->active_calls() == 0,
            "nothing stays reserved");
  return status.ok();
}

// Cut in two, as gRPC may hand it over.
bool CheckChunk(const std::string& bytes) {
  const size_t cut = bytes.empty() ? 0 : static_cast<uint8_t>(bytes.back()) % bytes.size();
  const grpc::Slice slices[] = {grpc::Slice(bytes.substr(0, cut)), grpc::Slice(bytes.substr(cut))};
  const auto pieces = ChunkOf({slices, 2});
  if (!pieces) return false;
  std::string chunk;
  for (const grpc::Slice& piece : *pieces) chunk.append(piece.begin(), piece.end());
  v1::ComputeStreamRequest parsed;
  Require(bytes.ends_with(chunk) && (!parsed.ParseFromString(bytes) || parsed.chunk() == chunk),
          "a chunk is what Protobuf would read");
  return true;
}

// Calls use(message), if the input is one.
template <class Use>
bool WithMessage(const std::string& input, Use use) {
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);  // Protobuf logs each bad string.
  const auto as = [&](auto message) {
    return message.ParseFromString(input.substr(1)) && use(message);
  };
  switch (input.empty() ? 0 : input[0]) {
    case kCompute:
      return as(v1::ComputeRequest());
    case kInfer:
      return as(inference::ModelInferRequest());
    case kCreate:
      return as(v1::CreateTensorRequest());
    case kPut:
      return as(v1::PutTensorRequest());
    default:
      return false;
  }
}

bool CheckInput(const std::string& input) {
  if (input.starts_with(kChunk)) return CheckChunk(input.substr(1));
  return WithMessage(input, [](const auto& request) { return Check(request); });
}

// Changes a size in every argument that has it, and keeps their bytes in step, since a change to
// one field seldom gets past the checks of shapes.
void Resize(v1::ComputeRequest& request, Random& random) {
  const int64_t from = AwkwardInteger(random);
  const int64_t to = AwkwardInteger(random);
  for (v1::Call& call : *request.mutable_calls()) {
    for (v1::Argument& argument : *call.mutable_arguments()) {
      if (!argument.has_tensor()) continue;
      v1::Tensor& tensor = *argument.mutable_tensor();
      std::ranges::replace(*tensor.mutable_shape(), from, to);
      const int64_t bytes = ByteCount(FromProto(tensor.dtype()), ToVector(tensor.shape()));
      if (bytes < 2000) tensor.mutable_data()->resize(bytes);
    }
  }
}

void Mutate(std::string& input, Random& random) {
  static const std::vector<std::string> kWords = RequestWords();
  const auto mutate = [&](auto& message) {
    if (random() % 4 != 0) MutateMessage(message, kWords, random);
    if constexpr (requires { message.calls(); }) {
      if (random() % 2 == 0) Resize(message, random);
    }
    input = input[0] + message.SerializeAsString();
    return true;
  };
  if (random() % 8 == 0 || !WithMessage(input, mutate)) MutateBytes(input, random);
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  const auto add = [&](char kind, const auto& message) {
    seeds.push_back(kind + message.SerializeAsString());
  };
  v1::PutTensorRequest put;
  for (const v1::Call& call : SeedCalls()) {
    v1::ComputeRequest request;
    *request.add_calls() = call;
    add(kCompute, request);
    add(kInfer, AsInference(call));
    v1::Tensor& first = *request.mutable_calls(0)->mutable_arguments(0)->mutable_tensor();
    first.clear_data();
    first.mutable_shared()->set_region("table");
    request.set_result_region("table");
    if (seeds.size() % 3 == 0) add(kCompute, request);
    *put.mutable_tensor() = call.arguments(0).tensor();
  }
  put.mutable_naming()->set_name("new");
  add(kPut, put);

  v1::CreateTensorRequest create;
  *create.mutable_naming() = put.naming();
  create.set_dtype(v1::D_TYPE_BFLOAT16);
  Assign(create.mutable_shape(), Shape{3, 2});
  create.set_init("normal");
  *create.mutable_options() = ToProto(Options{{"std", 0.5}, {"padding_idx", int64_t{1}}});
  add(kCreate, create);

  v1::ComputeStreamRequest chunk;
  chunk.set_chunk(std::string(200, '\1'));
  add(kChunk, chunk);
  return seeds;
}

}  // namespace

Target Requests() { return {"requests", Seeds, Mutate, CheckInput}; }

}  // namespace lossd::fuzz
