// The C++ client with tensors on a real or simulated GPU, which its server shares.

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <numeric>

#include "common/cuda_context.h"
#include "lossd/client.h"
#include "server/devices/cuda_device.h"
#include "server/monitor/metrics.h"
#include "server/rpc/server.h"
#include "tests/gpusim/control.h"
#include "tests/support/test_engine.h"

namespace lossd {
namespace {

class ClientOnGpu : public testing::Test {
 protected:
  static constexpr int64_t kRows = 100;
  static constexpr int64_t kClasses = 301;

  void SetUp() override {
    if (server::CountGpus().count == 0) GTEST_SKIP() << server::CountGpus().why_none;
    ASSERT_NE(mkdtemp(folder.data()), nullptr);
    setenv("GPUSIM_FAULTS", folder.c_str(), 1);
    gpu = CudaContext::Of(0);
    ASSERT_NE(gpu, nullptr);
    for (size_t i = 0; i < logits.size(); ++i) logits[i] = static_cast<float>(i % 13);
    std::iota(labels.begin(), labels.end(), 0);
    const server::Pools& pools = engine.emplace(server::RealDevices(), "cuda:0").engine().pools;
    replies.emplace(pools, 64 << 20);
    metrics.emplace(pools, engine->jobs(), *replies);
    running = *server::Server::Start({pools, engine->jobs(), *replies, *metrics},
                                     {.address = "unix:" + folder + "/s", .shared_memory = true});
    client.emplace(running->address());
  }

  void TearDown() override { std::filesystem::remove_all(folder); }

  Call LossOnHost() const {
    return {.op = "cross_entropy",
            .arguments = {{"input", Tensor::Borrow(DType::kFloat32, {kRows, kClasses}, logits)},
                          {"target", Tensor::Borrow(DType::kInt64, {kRows}, labels)}},
            .wrt = {"input"}};
  }

  Call LossOnGpu() const {
    Call call = LossOnHost();
    call.results_on = 0;
    for (Argument& argument : call.arguments) {
      auto& tensor = std::get<Tensor>(argument.value);
      const std::shared_ptr<void> memory = gpu->Allocate(tensor.bytes.size());
      EXPECT_TRUE(gpu->Upload(memory.get(), tensor.bytes, nullptr));
      tensor = Tensor::BorrowFromGpu(tensor.dtype, tensor.shape, memory.get());
      tensor.owner = memory;
    }
    return call;
  }

  void ExpectTheHostsBitsOnTheGpu(const CallResult& result) {
    const CallResult expected = *client->Compute(LossOnHost());
    const auto is_same = [&](const Tensor& on_gpu, const Tensor& on_host) {
      std::vector<std::byte> bytes(on_host.bytes.size());
      return on_gpu.gpu_address != nullptr && gpu->Download(bytes, on_gpu.gpu_address, nullptr) &&
             std::ranges::equal(bytes, on_host.bytes);
    };
    EXPECT_TRUE(is_same(*result.output, *expected.output));
    EXPECT_TRUE(is_same(result.gradients.at("input"), expected.gradients.at("input")));
    EXPECT_TRUE(is_same(result.extras.at("correct"), expected.extras.at("correct")));
  }

  std::string folder = testing::TempDir() + "lossd.XXXXXX";
  const CudaContext* gpu = nullptr;
  std::vector<float> logits = std::vector<float>(kRows * kClasses);
  std::vector<int64_t> labels = std::vector<int64_t>(kRows);
  std::optional<server::TestEngine> engine;
  std::optional<server::ReplyBuffers> replies;
  std::optional<server::Metrics> metrics;
  std::unique_ptr<server::Server> running;
  std::optional<Client> client;
};

TEST_F(ClientOnGpu, AResultOutlivesLaterCallsAndItsClient) {
  const CallResult kept = *client->Compute(LossOnGpu());
  std::ranges::reverse(labels);
  ExpectTheHostsBitsOnTheGpu(*client->Compute(LossOnGpu()));
  std::ranges::reverse(labels);
  client.emplace(running->address());
  ExpectTheHostsBitsOnTheGpu(kept);
}

TEST_F(ClientOnGpu, PutsATensorFromTheGpu) {
  ASSERT_TRUE(client->Put({"t"}, std::get<Tensor>(LossOnGpu().arguments[0].value)).ok());
  const Tensor read = *client->Read({"t"});
  EXPECT_TRUE(std::ranges::equal(read.values<float>(), logits));
}

TEST_F(ClientOnGpu, BadInputIsBlamedAndTheClientGoesOn) {
  Call call = LossOnGpu();
  call.results_on = 99;
  EXPECT_EQ(server::Blame(client->Compute(call)), "INVALID_OPTION results_on");
  call.results_on = 0;
  call.arguments[1].value = Tensor::BorrowFromGpu(DType::kInt64, {kRows}, labels.data());
  EXPECT_EQ(server::Blame(client->Compute(call)), "MALFORMED_TENSOR target");
  labels.back() = kClasses;
  EXPECT_EQ(server::Blame(client->Compute(LossOnGpu())), "INDEX_OUT_OF_RANGE target");
  labels.back() = 0;
  ExpectTheHostsBitsOnTheGpu(*client->Compute(LossOnGpu()));
}

class ClientOnSimulatedGpu : public ClientOnGpu {
 protected:
  void SetUp() override {
    if (gpusim::FindControl() == nullptr) GTEST_SKIP() << "it needs a simulated GPU";
    ClientOnGpu::SetUp();
  }

  // Of the second of two calls, in the client and the server together.
  int64_t HostBytesOfACall() {
    const Call call = LossOnGpu();
    ExpectTheHostsBitsOnTheGpu(*client->Compute(call));
    gpusim::FindControl()->take_traffic();
    const CallResult result = *client->Compute(call);
    const int64_t host_bytes = gpusim::FindControl()->take_traffic().host_bytes;
    ExpectTheHostsBitsOnTheGpu(result);
    return host_bytes;
  }
};

TEST_F(ClientOnSimulatedGpu, OnlyACheckAndTheScalarsPassThroughTheHost) {
  EXPECT_EQ(HostBytesOfACall(), 8 + 2 * 20);  // The scalars go down, and up again.
}

TEST_F(ClientOnSimulatedGpu, TheHostServesWhereThePathFailsItsProof) {
  for (const char* fault : {"/no_sharing.0", "/blank_imports.0", "/one_way_imports.0"}) {
    std::ofstream(folder + fault).put('\n');
    client.emplace(running->address());
    EXPECT_GT(HostBytesOfACall(), 4 * std::ssize(logits) * 4) << fault;
    std::filesystem::remove(folder + fault);
  }
}

TEST_F(ClientOnSimulatedGpu, ARegionIsNotUsedAgainWhileAStreamMayReadItsResults) {
  const Call first = LossOnGpu();
  const CallResult expected = *client->Compute(LossOnHost());
  const std::span<const std::byte> gradient = expected.gradients.at("input").bytes;
  std::ranges::reverse(labels);
  Call second = LossOnGpu();
  second.arguments = LossOnHost().arguments;  // So that nothing else waits for the default stream.
  const std::shared_ptr<void> copy = gpu->Allocate(gradient.size());
  ASSERT_TRUE(client->Compute(first).ok());
  ASSERT_TRUE(gpu->Copy(copy.get(), client->Compute(first)->gradients.at("input").gpu_address,
                        gradient.size(), nullptr));
  for (int i = 0; i < 2; ++i) ASSERT_TRUE(client->Compute(second).ok());
  std::vector<std::byte> found(gradient.size());
  ASSERT_TRUE(gpu->Download(found, copy.get(), nullptr));
  EXPECT_TRUE(std::ranges::equal(found, gradient));
}

}  // namespace
}  // namespace lossd
