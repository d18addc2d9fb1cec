#ifndef LOSSD_TESTS_SUPPORT_TEST_ENGINE_H_
#define LOSSD_TESTS_SUPPORT_TEST_ENGINE_H_

#include <chrono>
#include <future>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "server/engine/computation.h"
#include "server/engine/residents.h"
#include "tests/support/opaque_device.h"

namespace lossd::server {

// One call's results, on the host.
struct Answer {
  std::vector<float> Floats(const std::string& name) const;

  std::map<std::string, std::string> bytes;  // "output", "grad.input", "extra.sum" and so on.
  std::string device;
  std::vector<std::string> copied;
};

// Owns the bytes that inline tensors borrow.
class Arena {
 public:
  template <class T>
  InlineTensor Make(DType dtype, Shape shape, const std::vector<T>& values) {
    const ByteSpan bytes = std::as_bytes(std::span(values));
    return {dtype, std::move(shape), blocks_.emplace_back(bytes.begin(), bytes.end())};
  }
  InlineTensor Floats(Shape shape, const std::vector<float>& values) {
    return Make(DType::kFloat32, std::move(shape), values);
  }
  InlineTensor Indices(Shape shape, const std::vector<int64_t>& values) {
    return Make(DType::kInt64, std::move(shape), values);
  }
  InlineTensor Zeros(DType dtype, const Shape& shape) {
    return Make(dtype, shape, std::vector<char>(ByteCount(dtype, shape)));
  }

 private:
  std::list<std::vector<std::byte>> blocks_;
};

Pools::DeviceMaker CpuDevices(const CpuOptions& options = {});
Pools::DeviceMaker OpaqueDevices(const CpuOptions& options = {});

// cuda:N as the server opens it, and CPUs for the other names.
Pools::DeviceMaker RealDevices(int64_t gpu_memory_limit = int64_t{1} << 30);

// As --devices would list them.
std::string EveryGpu();

// An engine whose requests block.
class TestEngine {
 public:
  explicit TestEngine(const Pools::DeviceMaker& make_device, const std::string& devices = "",
                      const std::string& pools = "");

  Engine engine() { return {pools_, job_}; }
  Jobs& jobs() { return jobs_; }
  Store& store() { return job_->store(); }
  Device& device(const std::string& name) { return **pools_.FindDevice(name, ""); }
  const Pool& default_pool() const { return pools_.default_pool(); }
  OpaqueDevice& opaque(const std::string& name) {
    return dynamic_cast<OpaqueDevice&>(device(name));
  }

  static std::future<Result<std::vector<Answer>>> Start(Computation computation,
                                                        const Cancellation& cancellation = {});
  Result<std::vector<Answer>> Compute(const ComputeRequest& request);
  Result<Answer> Compute(const Call& call);

  Result<Resident> Put(const Naming& naming, const InlineTensor& tensor,
                       const Placement& where = {});
  Result<Resident> Create(const CreateRequest& request, const Cancellation& cancellation = {});
  Result<Resident> Move(const std::string& name, const std::string& device);
  Result<Resident> Replicate(const std::string& name, const std::string& pool);

  // As the only rank. An arrival takes the ticket's next sequence number.
  Result<Ticket> Join(const ResidentRef& parameter, const std::string& optimizer);
  Result<Outcome> Arrive(Ticket& ticket, const std::optional<Hyperparameters>& step);

  std::string Read(const std::string& name, size_t replica = 0);

 private:
  const Pools pools_;
  Jobs jobs_{pools_, {.lease_grace = std::chrono::milliseconds(50)}};
  const JobPtr job_ = *jobs_.Open(kDefaultJob);
};

// The reason of a failure and the arguments at fault, as in "SHAPE_MISMATCH input,target"; or "ok".
std::string Blame(const Error& error);
template <class T>
std::string Blame(const Result<T>& result) {
  return result.ok() ? "ok" : Blame(result.error());
}

// Polls for up to ten seconds.
bool Eventually(const std::function<bool()>& condition);

}  // namespace lossd::server

#endif  // LOSSD_TESTS_SUPPORT_TEST_ENGINE_H_
