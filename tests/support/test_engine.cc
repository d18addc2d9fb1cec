#include "tests/support/test_engine.h"

#include <cstring>
#include <thread>

#include "absl/strings/str_join.h"
#include "common/macros.h"
#include "server/devices/cuda_device.h"

namespace lossd::server {
namespace {

std::string Download(const TensorMemory& memory) {
  const SharedBytes data = *memory.Download(0, memory.size());
  return {reinterpret_cast<const char*>(data.bytes.data()), data.bytes.size()};
}

Result<std::vector<Answer>> ToAnswers(Result<std::vector<CallResult>> results) {
  if (!results.ok()) return results.error();
  std::vector<Answer> answers;
  for (const CallResult& result : *std::move(results)) {
    Answer answer = {.device = result.device, .copied = result.copied};
    if (result.output) answer.bytes["output"] = Download(result.output->memory);
    for (const auto& grad : result.gradients)
      answer.bytes["grad." + grad.name] = Download(grad.memory);
    for (const auto& extra : result.extras)
      answer.bytes["extra." + extra.name] = Download(extra.memory);
    answers.push_back(std::move(answer));
  }
  return answers;
}

template <class T = Resident>
Result<T> Await(const std::type_identity_t<std::function<void(Trainer::Done<T>)>>& start) {
  std::promise<Result<T>> promise;
  auto future = promise.get_future();
  start([promise = std::move(promise)](Result<T> result) mutable {
    promise.set_value(std::move(result));
  });
  return future.get();
}

}  // namespace

std::vector<float> Answer::Floats(const std::string& name) const {
  const std::string& data = bytes.at(name);
  std::vector<float> values(data.size() / sizeof(float));
  std::copy(data.begin(), data.end(), reinterpret_cast<char*>(values.data()));
  return values;
}

Pools::DeviceMaker CpuDevices(const CpuOptions& options) {
  return [=](const std::string& name, int) { return MakeCpuDevice(name, options); };
}

Pools::DeviceMaker OpaqueDevices(const CpuOptions& options) {
  return [=](const std::string& name, int) {
    return std::unique_ptr<Device>(std::make_unique<OpaqueDevice>(name, options));
  };
}

Pools::DeviceMaker RealDevices(int64_t gpu_memory_limit) {
  return [=](const std::string& name, int) -> Result<std::unique_ptr<Device>> {
    if (name.starts_with("cpu")) return MakeCpuDevice(name, {});
    return OpenGpu(name, gpu_memory_limit);
  };
}

std::string EveryGpu() {
  std::string names;
  for (int i = 0; i < CountGpus().count; ++i) names += "cuda:" + std::to_string(i) + ",";
  return names;
}

TestEngine::TestEngine(const Pools::DeviceMaker& make_device, const std::string& devices,
                       const std::string& pools)
    : pools_(*Pools::Make(devices, pools, make_device)) {}

std::future<Result<std::vector<Answer>>> TestEngine::Start(Computation computation,
                                                           const Cancellation& cancellation) {
  std::promise<Result<std::vector<Answer>>> promise;
  auto future = promise.get_future();
  std::move(computation).Run(cancellation, [promise = std::move(promise)](auto results) mutable {
    promise.set_value(ToAnswers(std::move(results)));
  });
  return future;
}

Result<std::vector<Answer>> TestEngine::Compute(const ComputeRequest& request) {
  LOSSD_ASSIGN_OR_RETURN(Computation computation, Computation::Prepare(engine(), request));
  return Start(std::move(computation)).get();
}

Result<Answer> TestEngine::Compute(const Call& call) {
  LOSSD_ASSIGN_OR_RETURN(std::vector<Answer> answers, Compute(ComputeRequest{.calls = {call}}));
  return std::move(answers[0]);
}

Result<Resident> TestEngine::Put(const Naming& naming, const InlineTensor& tensor,
                                 const Placement& where) {
  LOSSD_ASSIGN_OR_RETURN(NewTensor admitted, PreparePut(engine(), naming, where, tensor));
  return Commit(engine(), std::move(admitted));
}

Result<Resident> TestEngine::Create(const CreateRequest& request,
                                    const Cancellation& cancellation) {
  return Await(
      [&](ResidentDone done) { server::Create(engine(), request, cancellation, std::move(done)); });
}

Result<Resident> TestEngine::Move(const std::string& name, const std::string& device) {
  return Await(
      [&](ResidentDone done) { server::Move(engine(), {name}, {device}, {}, std::move(done)); });
}

Result<Resident> TestEngine::Replicate(const std::string& name, const std::string& pool) {
  return Await(
      [&](ResidentDone done) { server::Replicate(engine(), {name}, pool, {}, std::move(done)); });
}

Result<Ticket> TestEngine::Join(const ResidentRef& parameter, const std::string& optimizer) {
  const Result<Joined> joined = Await<Joined>(
      [&](auto done) { job_->trainer().Join({{parameter}, optimizer}, {}, std::move(done)); });
  if (!joined.ok()) return joined.error();
  return joined->ticket;
}

Result<Outcome> TestEngine::Arrive(Ticket& ticket, const std::optional<Hyperparameters>& step) {
  ++ticket.sequence;
  return Await<Outcome>(
      [&](auto done) { job_->trainer().Arrive(ticket, step, 0, {std::move(done)}); });
}

std::string TestEngine::Read(const std::string& name, size_t replica) {
  const TensorMemory values = (*store().Find({name}))->values;
  return Download(values.is_sharded ? values : TensorMemory{{values.buffers.at(replica)}});
}

std::string Blame(const Error& error) {
  return error.reason() + " " + absl::StrJoin(error.violations[0].arguments, ",");
}

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace lossd::server
