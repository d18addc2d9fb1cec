// Times one call through the engine, for engine.py: checks, placement, allocation, kernels, and
// freeing the results. Its arguments are residents, as PyTorch's are already in memory.
//
//   engine_timer CALL_JSON ARGUMENTS.safetensors RESULTS.safetensors
//
// It writes one call's results, and then answers each count on standard input with a line of that
// many times, in seconds.

#include <chrono>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>

#include "bench/timer_loop.h"
#include "common/macros.h"
#include "common/safetensors.h"
#include "server/devices/cpu_device.h"
#include "server/devices/cuda_device.h"
#include "server/engine/computation.h"
#include "server/engine/residents.h"

namespace lossd::server {
namespace {

using nlohmann::json;

Value ToValue(const json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  return value.get<std::string>();
}

// One for each input that there is.
Result<std::vector<ComputeRequest>> LoadRequests(const Engine& engine, const json& spec,
                                                 const std::string& path) {
  Call call = {.op = spec.at("op"), .wrt = spec.at("wrt")};
  for (const auto& [name, value] : spec.at("options").items()) call.options[name] = ToValue(value);
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes file, MapFile(path));
  LOSSD_ASSIGN_OR_RETURN(const TensorMap tensors, ParseSafetensors(file));
  std::vector<std::string> inputs = {"input"};
  for (const auto& [name, tensor] : tensors) {
    LOSSD_ASSIGN_OR_RETURN(
        NewTensor put, PreparePut(engine, {name}, {}, {tensor.dtype, tensor.shape, tensor.bytes}));
    LOSSD_RETURN_IF_ERROR(Commit(engine, std::move(put)));
    const Argument argument = {name, ResidentRef{name}};
    if (name == kGradOutput) {
      call.grad_output = argument;
    } else if (name.starts_with("later input ")) {
      inputs.push_back(name);
    } else if (name != inputs[0]) {
      call.arguments.push_back(argument);
    }
  }
  std::vector<ComputeRequest> requests(inputs.size(), {.calls = {call}});
  for (size_t i = 0; i < inputs.size(); ++i)
    requests[i].calls[0].arguments.push_back({"input", ResidentRef{inputs[i]}});
  return requests;
}

Result<std::vector<CallResult>> Compute(const Engine& engine, const ComputeRequest& request) {
  LOSSD_ASSIGN_OR_RETURN(Computation computation, Computation::Prepare(engine, request));
  std::promise<Result<std::vector<CallResult>>> promise;
  auto future = promise.get_future();
  std::move(computation).Run({}, [promise = std::move(promise)](auto results) mutable {
    promise.set_value(std::move(results));
  });
  return future.get();
}

Status SaveResults(const Engine& engine, const ComputeRequest& request, const std::string& path) {
  LOSSD_ASSIGN_OR_RETURN(const std::vector<CallResult> results, Compute(engine, request));
  std::vector<DeviceTensor> tensors = results[0].gradients;
  tensors.push_back(*results[0].output);
  TensorMap saved;
  for (const DeviceTensor& tensor : tensors) {
    LOSSD_ASSIGN_OR_RETURN(const SharedBytes data, tensor.memory.Download(0, tensor.memory.size()));
    saved[tensor.name] = {tensor.dtype, tensor.shape, data.bytes, data.owner};
  }
  return WriteSafetensors(path, saved);
}

Status Serve(const json& spec, const std::string& arguments_path, const std::string& results_path) {
  CpuOptions options = {.threads = spec.at("threads"), .memory_limit = spec.at("memory_limit")};
  LOSSD_ASSIGN_OR_RETURN(options.kernels, FindHostKernels(spec.at("isa").get<std::string>()));
  const auto make = [&](const std::string& name, int) -> Result<std::unique_ptr<Device>> {
    if (name.starts_with("cpu:")) return MakeCpuDevice(name, options);
    return OpenGpu(name, options.memory_limit);
  };
  LOSSD_ASSIGN_OR_RETURN(const Pools pools,
                         Pools::Make(spec.at("device").get<std::string>(), "", make));
  Jobs jobs(pools, {});
  const Engine engine = {pools, *jobs.Open(kDefaultJob)};
  LOSSD_ASSIGN_OR_RETURN(const std::vector<ComputeRequest> requests,
                         LoadRequests(engine, spec, arguments_path));
  LOSSD_RETURN_IF_ERROR(SaveResults(engine, requests[0], results_path));

  size_t calls = 0;
  return AnswerCounts([&]() -> Status {
    LOSSD_RETURN_IF_ERROR(Compute(engine, requests[++calls % requests.size()]));
    return Ok{};
  });
}

}  // namespace
}  // namespace lossd::server

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "engine_timer is run by scripts/bench.\n";
    return EXIT_FAILURE;
  }
  const lossd::Status status =
      lossd::server::Serve(nlohmann::json::parse(argv[1]), argv[2], argv[3]);
  if (!status.ok()) std::cerr << status.error().Message() << '\n';
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
