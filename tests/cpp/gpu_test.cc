// The CUDA device, through the engine, on real or simulated GPUs.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ctime>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "server/devices/cuda_device.h"
#include "tests/gpusim/control.h"
#include "tests/support/test_engine.h"

namespace lossd::server {
namespace {

using testing::HasSubstr;

class OnGpus : public testing::Test {
 protected:
  void SetUp() override {
    if (gpus.count == 0) GTEST_SKIP() << gpus.why_none;
  }

  // Bytes that differ everywhere, so that a misplaced piece shows.
  InlineTensor Noise(int64_t words, uint64_t seed = 0) {
    std::mt19937_64 random(seed);
    std::vector<int64_t> values(words);
    for (int64_t& value : values) value = static_cast<int64_t>(random());
    return arena.Indices({words}, values);
  }

  static std::string BytesOf(const InlineTensor& tensor) {
    return {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()};
  }

  Call Loss(const std::string& device = "") {
    return {
        .op = "cross_entropy",
        .arguments = {{"input", arena.Floats({1, 2}, {0, 1})}, {"target", arena.Indices({1}, {1})}},
        .device = device};
  }

  const GpuCount gpus = CountGpus();
  Arena arena;
};

TEST_F(OnGpus, UploadsFarLargerThanTheStagingRingArriveWholeFromManyThreads) {
  TestEngine engine(RealDevices(), "cuda:0");
  std::vector<InlineTensor> tensors;
  std::vector<std::jthread> threads;
  tensors.reserve(3);
  threads.reserve(3);
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([&engine, i, &tensor = tensors.emplace_back(Noise(5'000'001, i))] {
      ASSERT_TRUE(engine.Put({std::to_string(i)}, tensor).ok());
      EXPECT_TRUE(engine.Read(std::to_string(i)) == BytesOf(tensor));
    });
  }
}

TEST_F(OnGpus, ATensorMovesWholeBetweenEveryTwoDevices) {
  TestEngine engine(RealDevices(), EveryGpu() + "cpu:0");
  for (const int64_t words : {0, 700'001}) {
    const InlineTensor tensor = Noise(words);
    for (const Device* from : engine.default_pool().devices) {
      for (const Device* to : engine.default_pool().devices) {
        ASSERT_TRUE(engine.Put({"t", "", true}, tensor, {from->name()}).ok());
        ASSERT_EQ(Blame(engine.Move("t", to->name())), "ok");
        EXPECT_TRUE(engine.Read("t") == BytesOf(tensor)) << from->name() << " to " << to->name();
      }
    }
  }
}

TEST_F(OnGpus, ARequestDroppedWithItsUploadInFlightHarmsNothing) {
  TestEngine engine(RealDevices(), "cuda:0");
  for (int i = 0; i < 3; ++i) ASSERT_TRUE(Computation::Prepare(engine.engine(), {{Loss()}}).ok());
  EXPECT_EQ(Blame(engine.Compute(Loss())), "ok");
  EXPECT_EQ(engine.device("cuda:0").memory().usage().used, 0);
}

TEST_F(OnGpus, ABufferMayOutliveItsDevice) {
  std::unique_ptr<Device> device = *OpenGpu("cuda:0", 1 << 20);
  BufferPtr buffer = *device->ReserveAndAllocate(0);
  EXPECT_NE(buffer->address(), nullptr);
  device.reset();
  buffer.reset();
  EXPECT_TRUE(OpenGpu("cuda:0", 1 << 20).ok());
}

TEST_F(OnGpus, ARequestOverTheBudgetIsRefusedAlone) {
  TestEngine engine(RealDevices(1 << 20), "cuda:0");
  EXPECT_EQ(Blame(engine.Put({"t"}, Noise(1 << 18))), "OUT_OF_MEMORY tensor");
  EXPECT_EQ(Blame(engine.Compute(Loss())), "ok");
}

TEST_F(OnGpus, OneThatIsAbsentIsNamedWithThoseThatArePresent) {
  for (const std::string& name :
       {"cuda:" + std::to_string(gpus.count), std::string("cuda:4294967295")}) {
    const auto device = OpenGpu(name, 1 << 20);
    ASSERT_EQ(Blame(device), "UNKNOWN_DEVICE devices");
    EXPECT_THAT(device.error().Message(), HasSubstr(name + ": this process sees only cuda:0"));
  }
}

class OnSimulatedGpus : public OnGpus {
 protected:
  void SetUp() override {
    if (gpusim::FindControl() == nullptr || gpus.count < 4)
      GTEST_SKIP() << "it needs 4 simulated GPUs";
    ASSERT_NE(mkdtemp(faults_.data()), nullptr);
    setenv("GPUSIM_FAULTS", faults_.c_str(), 1);
    engine.emplace(RealDevices(), EveryGpu(), "odd=cuda:1,cuda:3;mixed=cuda:2,cpu:0");
  }

  void TearDown() override { std::filesystem::remove_all(faults_); }

  void Inject(const std::string& fault) { std::ofstream(faults_ + "/" + fault).put('\n'); }
  void Lift(const std::string& fault) { std::filesystem::remove(faults_ + "/" + fault); }

  std::future<Result<std::vector<Answer>>> Start(const ComputeRequest& request) {
    return TestEngine::Start(*Computation::Prepare(engine->engine(), request));
  }

  std::optional<TestEngine> engine;

 private:
  std::string faults_ = testing::TempDir() + "gpusim.XXXXXX";
};

TEST_F(OnSimulatedGpus, PeersCopyDirectlyAndOthersThroughTheHost) {
  ASSERT_TRUE(engine->Put({"t"}, Noise(1000), {"cuda:0"}).ok());
  const auto bytes_between_peers = [&](const char* to) {
    gpusim::FindControl()->take_traffic();
    EXPECT_EQ(Blame(engine->Move("t", to)), "ok");
    return gpusim::FindControl()->take_traffic().peer_bytes;
  };
  EXPECT_EQ(bytes_between_peers("cuda:1"), 8000);
  EXPECT_EQ(bytes_between_peers("cuda:2"), 0);
}

TEST_F(OnSimulatedGpus, ACopyThatAPeerLosesIsMadeAgainThroughTheHost) {
  const InlineTensor tensor = Noise(1000);
  ASSERT_TRUE(engine->Put({"t"}, tensor, {"cuda:0"}).ok());
  Inject("lost_peer_copies.1");
  ASSERT_EQ(Blame(engine->Move("t", "cuda:1")), "ok");
  EXPECT_TRUE(engine->Read("t") == BytesOf(tensor));
}

TEST_F(OnSimulatedGpus, ALostCopyIsNoticedInABlockThatHasItsEndsAlready) {
  const InlineTensor tensor = Noise(10'000);
  std::string stale = BytesOf(tensor);
  ++stale[stale.size() / 2];
  ASSERT_TRUE(engine->Put({"from"}, tensor, {"cuda:0"}).ok());
  ASSERT_TRUE(
      engine->Put({"to"}, {tensor.dtype, tensor.shape, std::as_bytes(std::span(stale))}, {"cuda:1"})
          .ok());
  const auto buffer_of = [&](const char* name) {
    return (*engine->store().Find({name}))->values.buffers[0];
  };
  Inject("lost_peer_copies.1");
  ASSERT_EQ(Blame(engine->device("cuda:1").Copy({buffer_of("from")}, *buffer_of("to"), 0)), "ok");
  EXPECT_TRUE(engine->Read("to") == BytesOf(tensor));
}

// In the letters of docs/sharding.md. The 11 blocks are cut at 2, 5 and 8.
class Crossing : public OnSimulatedGpus {
 protected:
  static constexpr int64_t kN = 4;
  static constexpr int64_t kBlocks = 11;
  static constexpr int64_t kH = 3;

  void SetUp() override {
    OnSimulatedGpus::SetUp();
    if (IsSkipped()) return;
    Inject("all_peers.0");
    ASSERT_EQ(Blame(engine->Create(
                  {{"w"}, {.sharded = true}, DType::kFloat32, {kBlocks * kernels::kBlock, kH}})),
              "ok");
    ticket = *engine->Join({"w"}, "adamw");
    Crossed();
  }

  static int64_t Crossed() { return gpusim::FindControl()->take_traffic().peer_bytes; }

  int64_t CrossedBy(Call call, const std::string& trained = "") {
    call.device = "cuda:0";
    ComputeRequest request = {.calls = {call}};
    if (!trained.empty()) {
      request.calls[0].accumulate = {trained};
      request.calls[0].gradients_only = true;
      ++ticket.sequence;
      request.ticket = ticket;
    }
    EXPECT_EQ(Blame(engine->Compute(request)), "ok");
    return Crossed();
  }

  int64_t CrossedByRound(const std::optional<Hyperparameters>& step) {
    EXPECT_EQ(Blame(engine->Arrive(ticket, step)), "ok");
    return Crossed();
  }

  Ticket ticket;
};

TEST_F(Crossing, AHeadsBytesAreTheManuals) {
  constexpr int64_t kR = 5;
  constexpr int64_t kBlocksAway = 9;
  constexpr int64_t kRootsAway = 6;  // 2-3, 4; 5, 6-7; 8-9, 10.
  Call call = {.op = "linear_cross_entropy",
               .arguments = {{"input", arena.Zeros(DType::kFloat32, {kR, kH})},
                             {"linear_weight", ResidentRef{"w"}},
                             {"target", arena.Zeros(DType::kInt64, {kR})}}};
  EXPECT_EQ(CrossedBy(call), (kN - 1) * kR * (4 * kH + 8) + 24 * kR * kBlocksAway);
  call.arguments.push_back({"normalizers", arena.Floats({kR, 3}, std::vector<float>(3 * kR, 1))});
  call.wrt = {"input"};
  EXPECT_EQ(CrossedBy(call, "linear_weight"),
            (kN - 1) * (kR * (4 * kH + 20) + 4) + 4 * kR * kH * kRootsAway);
  EXPECT_EQ(CrossedByRound(std::nullopt), 4 * kBlocksAway * kernels::kBlock);
  EXPECT_EQ(CrossedByRound(Hyperparameters()), 0);
}

TEST_F(Crossing, ATablesBytesAreTheManuals) {
  constexpr int64_t kR = 2;
  constexpr int64_t kIds = 8;
  constexpr int64_t kIdsAway = 6;
  constexpr int64_t kDistinctAway = 4;
  const Call call = {
      .op = "embedding_bag",
      .arguments = {
          {"input", arena.Indices({kR, 4}, {0, 9000, 9000, 30'000, 1, 40'000, 40'000, 40'001})},
          {"weight", ResidentRef{"w"}}}};
  EXPECT_EQ(CrossedBy(call), kDistinctAway * (4 * kH + 8));
  EXPECT_EQ(CrossedBy(call, "weight"), (kN - 1) * (16 * kIds + kR * (4 * kH + 4)) + 8 * kIdsAway);
  EXPECT_EQ(CrossedByRound(std::nullopt), 4 * kDistinctAway);
  EXPECT_EQ(CrossedByRound(Hyperparameters()), 0);
}

TEST_F(OnSimulatedGpus, MemoryThatThePoolHoldsIsGivenUpForARequestThatNeedsIt) {
  Inject("fragmented.0");
  EXPECT_EQ(Blame(engine->Compute(Loss("cuda:0"))), "ok");
}

TEST_F(OnSimulatedGpus, FreedMemoryIsKeptForTheNextCallAndGivenBackWhenIdle) {
  const auto pooled = [] { return gpusim::FindControl()->pooled_bytes(0); };
  auto open_call = engine->device("cuda:0").CountCall();
  ASSERT_TRUE(engine->device("cuda:0").ReserveAndAllocate(1 << 20).ok());
  ASSERT_EQ(Blame(engine->Compute(Loss("cuda:0"))), "ok");
  std::this_thread::sleep_for(std::chrono::milliseconds(2500));
  EXPECT_GE(pooled(), 1 << 19);
  open_call.reset();
  EXPECT_TRUE(Eventually([&] { return pooled() == 0; }));
}

TEST_F(OnSimulatedGpus, ALongWaitTakesNoCore) {
  Inject("hold.0");
  gpusim::FindControl()->take_traffic();
  const std::clock_t before = std::clock();
  auto held = Start({{Loss("cuda:0")}});
  EXPECT_EQ(held.wait_for(std::chrono::seconds(1)), std::future_status::timeout);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 4);
  ASSERT_TRUE(engine->Put({"t"}, Noise(3'000'000), {"cuda:0"}).ok());  // It fills the ring.
  Lift("hold.0");
  EXPECT_TRUE(held.get().ok());
  const gpusim::Traffic traffic = gpusim::FindControl()->take_traffic();
  EXPECT_GT(traffic.waits, 1);
  EXPECT_EQ(traffic.spinning_waits, 0);
}

// In one piece, this product would pass the simulator's limit of 2^30 instructions.
TEST_F(OnSimulatedGpus, OneWithADisplaySaysSoAndOutlastsALongProduct) {
  EXPECT_THAT(engine->device("cuda:0").Description(), testing::Not(HasSubstr("time limit")));
  Inject("display.0");
  engine.emplace(RealDevices(), "cuda:0");
  EXPECT_THAT(engine->device("cuda:0").Description(), HasSubstr("time limit"));
  const auto floats = [&](int64_t rows, int64_t columns) {
    std::vector<float> values(rows * columns);
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 1009) / 7;
    return arena.Floats({rows, columns}, values);
  };
  Call call = {.op = "linear",
               .arguments = {{"input", floats(1030, 1024)}, {"weight", floats(1024, 1024)}},
               .device = "cpu:0"};
  const auto expected = engine->Compute(call);
  call.device = "cuda:0";
  const auto found = engine->Compute(call);
  ASSERT_EQ(Blame(found), "ok");
  EXPECT_TRUE(found->bytes == expected->bytes);
}

TEST_F(OnSimulatedGpus, CopiesGoOnWhileAKernelRuns) {
  Inject("hold.0");
  auto held = Start({{Loss("cuda:0")}});
  const InlineTensor tensor = Noise(3'000'000);
  ASSERT_TRUE(engine->Put({"t"}, tensor, {"cuda:0"}).ok());
  EXPECT_TRUE(engine->Read("t") == BytesOf(tensor));
  EXPECT_EQ(held.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  Lift("hold.0");
  EXPECT_TRUE(held.get().ok());
}

TEST_F(OnSimulatedGpus, OneThatIsBusyHoldsUpNoOther) {
  Inject("hold.1");
  auto held = Start({{Loss()}, "odd"});
  for (int i = 0; i < 3; ++i) EXPECT_EQ(Start({{Loss()}, "odd"}).get()->at(0).device, "cuda:3");
  Lift("hold.1");
  EXPECT_EQ(held.get()->at(0).device, "cuda:1");
}

TEST_F(OnSimulatedGpus, APoolMayMixGpusAndCpus) {
  const std::vector<Answer> answers = *engine->Compute({{Loss(), Loss()}, "mixed"});
  EXPECT_EQ(answers[0].device + " " + answers[1].device, "cuda:2 cpu:0");
  EXPECT_EQ(answers[0].bytes, answers[1].bytes);
}

TEST_F(OnSimulatedGpus, RunningOutOfMemoryFailsThatRequestAlone) {
  const InlineTensor tensor = Noise(10);
  ASSERT_TRUE(engine->Put({"t"}, tensor, {"cuda:0"}).ok());
  for (const auto& [fault, blame] :
       {std::pair("oom.0", "OUT_OF_MEMORY input"), std::pair("launch_oom.0", "OUT_OF_MEMORY ")}) {
    Inject(fault);
    EXPECT_EQ(Blame(engine->Compute(Loss("cuda:0"))), blame);
    Lift(fault);
    EXPECT_EQ(Blame(engine->Compute(Loss("cuda:0"))), "ok");
  }
  EXPECT_EQ(engine->Read("t"), BytesOf(tensor));
  EXPECT_EQ(engine->device("cuda:0").memory().usage().used, 80);
}

}  // namespace
}  // namespace lossd::server
