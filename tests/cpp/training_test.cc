// What only a device that can be held up, or fail on request, can show.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>

#include "server/checkpoints/checkpoints.h"
#include "tests/support/test_engine.h"

namespace lossd::server {
namespace {

template <class T, class Start>
std::future<Result<T>> Later(Start start) {
  auto promise = std::make_shared<std::promise<Result<T>>>();
  start([promise](Result<T> result) { promise->set_value(std::move(result)); });
  return promise->get_future();
}

// The tables "cpu:0" and "cpu:1", each of two zeros on that device, in one group.
class Training : public testing::Test {
 protected:
  Training() {
    for (const char* name : {"cpu:0", "cpu:1"})
      EXPECT_TRUE(engine.Put({name}, arena.Floats({2, 1}, {0, 0}), {name}).ok());
    ticket = Later<Joined>(
                 [&](const auto& done) { trainer.Join({{{"cpu:0"}, {"cpu:1"}}, "sgd"}, {}, done); })
                 .get()
                 ->ticket;
  }

  Call Lookup(const std::string& table) {
    return {.op = "embedding",
            .arguments = {{"input", arena.Indices({1}, {0})}, {"weight", ResidentRef{table}}}};
  }

  // Adds 1 to the gradient of each table's first row.
  ComputeRequest Backward() {
    ++ticket.sequence;
    ComputeRequest request = {.calls = {Lookup("cpu:0"), Lookup("cpu:1")}, .ticket = ticket};
    for (Call& call : request.calls) call.accumulate = {"weight"};
    return request;
  }

  std::future<Result<Outcome>> Step() {
    ++ticket.sequence;
    return Later<Outcome>([&](const auto& done) {
      trainer.Arrive(ticket, Hyperparameters{{{"lr", 1.0}}}, 0, {done});
    });
  }

  // Keeps a device from its later jobs while the result lives.
  std::promise<void> Hold(const std::string& device) {
    std::promise<void> gate;
    engine.device(device).Submit([opened = gate.get_future()](Stream&) { opened.wait(); });
    return gate;
  }

  float FirstOf(const std::string& table) {
    return engine.Compute(Lookup(table))->Floats("output")[0];
  }

  Arena arena;
  TestEngine engine{OpaqueDevices(), "cpu:0,cpu:1"};
  Trainer& trainer = engine.engine().trainer();
  Ticket ticket;
};

TEST_F(Training, ARetryThatOvertakesItsOriginalCountsOnce) {
  const ComputeRequest request = Backward();
  std::promise<void> gate = Hold("cpu:1");
  auto original = TestEngine::Start(*Computation::Prepare(engine.engine(), request));
  auto retry = TestEngine::Start(*Computation::Prepare(engine.engine(), request));
  gate.set_value();
  ASSERT_EQ(Blame(original.get()) + Blame(retry.get()), "okok");
  ASSERT_EQ(Blame(Step().get()), "ok");
  EXPECT_EQ(FirstOf("cpu:0"), -1);
  EXPECT_EQ(FirstOf("cpu:1"), -1);
}

TEST_F(Training, ARequestThatFailsOnOneDeviceAddsNothingOnTheOther) {
  ASSERT_EQ(Blame(engine.Compute(Backward())), "ok");
  engine.opaque("cpu:1").fail_kernels = true;
  EXPECT_EQ(Blame(engine.Compute(Backward())), "DEVICE_FAILED ");
  engine.opaque("cpu:1").fail_kernels = false;
  ASSERT_EQ(Blame(Step().get()), "ok");
  EXPECT_EQ(FirstOf("cpu:0"), -1);
}

TEST_F(Training, AStepAfterAdmissionIsSeenWholeOrMakesAPinnedCallStale) {
  ASSERT_EQ(Blame(engine.Compute(Backward())), "ok");
  Call pinned = Lookup("cpu:0");
  std::get<ResidentRef>(pinned.arguments[1].source).version = 1;
  Computation stale = *Computation::Prepare(engine.engine(), {.calls = {pinned}});
  Computation both =
      *Computation::Prepare(engine.engine(), {.calls = {Lookup("cpu:0"), Lookup("cpu:1")}});
  std::promise<void> gate = Hold("cpu:1");
  auto step = Step();
  auto answers = TestEngine::Start(std::move(both));
  gate.set_value();
  ASSERT_EQ(Blame(step.get()), "ok");
  for (const Answer& answer : *answers.get())
    EXPECT_THAT(answer.Floats("output"), testing::ElementsAre(-1));
  EXPECT_EQ(Blame(TestEngine::Start(std::move(stale)).get()), "STALE_VERSION weight");
}

TEST(Waits, ATablesStepWaitsForItsDeviceAtMostFourTimes) {
  Arena arena;
  TestEngine engine(OpaqueDevices());
  ASSERT_EQ(Blame(engine.Create({{"table"}, {}, DType::kFloat32, {1000, 8}})), "ok");
  Ticket ticket = *engine.Join({"table"}, "rowwise_adagrad");
  const Call forward = {.op = "embedding_bag",
                        .arguments = {{"input", arena.Indices({3}, {5, 1, 5})},
                                      {"offsets", arena.Indices({2}, {0, 2})},
                                      {"weight", ResidentRef{"table"}}}};
  Call backward = forward;
  backward.accumulate = {"weight"};
  backward.gradients_only = true;
  for (; ticket.step < 2; ++ticket.step) {
    engine.opaque("cpu").waits = 0;
    // The download of the bags counts too.
    EXPECT_EQ(engine.Compute(forward)->Floats("output")[0] < 0, ticket.step > 0);
    ++ticket.sequence;
    ASSERT_EQ(Blame(engine.Compute({.calls = {backward}, .ticket = ticket})), "ok");
    ASSERT_EQ(Blame(engine.Arrive(ticket, Hyperparameters())), "ok");
    EXPECT_LE(engine.opaque("cpu").waits, 4);
  }
}

TEST_F(Training, HalfAStepIsNeitherServedNorSaved) {
  const std::string folder = testing::TempDir() + "lossd-half-step-" + std::to_string(getpid());
  const auto data_dir = *DataDir::Open(folder);
  JobCheckpoints checkpoints(engine.engine().pools, *data_dir, engine.engine().job);
  const auto save = [&] { return Blame(checkpoints.Save("good", {})); };
  ASSERT_EQ(save(), "ok");
  ASSERT_EQ(Blame(engine.Compute(Backward())), "ok");

  // The second device fails between the step's two tasks there.
  std::promise<void> gate = Hold("cpu:0");
  auto step = Step();
  engine.device("cpu:1").Submit([&](Stream&) { engine.opaque("cpu:1").fail_kernels = true; });
  gate.set_value();
  EXPECT_EQ(Blame(step.get()), "DEVICE_FAILED cpu:1");
  engine.opaque("cpu:1").fail_kernels = false;

  EXPECT_EQ(Blame(engine.Compute(Lookup("cpu:0"))), "STATE_LOST weight");
  EXPECT_EQ(Blame(Step().get()), "STATE_LOST name");
  EXPECT_EQ(save(), "STATE_LOST name");
  EXPECT_EQ(Blame(checkpoints.RollBack("", {}, {})), "ok");
  EXPECT_EQ(FirstOf("cpu:0"), 0);
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace lossd::server
