// Shards under concurrent use, which is for TSan too.

#include <gtest/gtest.h>

#include <thread>

#include "tests/support/test_engine.h"

namespace lossd::server {
namespace {

constexpr int64_t kClasses = 5 * kernels::kBlock + 7;

Call HeadOf(Arena& arena, const std::string& weight) {
  return {.op = "linear_cross_entropy",
          .arguments = {{"input", arena.Floats({3, 2}, {1, -2, 0.5, 3, -1, 0})},
                        {"linear_weight", ResidentRef{weight}},
                        {"target", arena.Indices({3}, {0, 9000, kClasses - 1})}},
          .wrt = {"input"}};
}

Call BagsOf(Arena& arena, const std::string& weight) {
  return {.op = "embedding_bag",
          .arguments = {{"input", arena.Indices({2, 3}, {5, 20'000, 5, 9000, 13'000, 5})},
                        {"weight", ResidentRef{weight}}}};
}

void Train(TestEngine& engine, const std::string& weight) {
  Arena arena;
  Ticket ticket = *engine.Join({weight}, "adamw");
  std::vector<Call> calls = {BagsOf(arena, weight), HeadOf(arena, weight)};
  calls[0].accumulate = {"weight"};
  calls[1].accumulate = {"linear_weight"};
  for (; ticket.step < 10; ++ticket.step) {
    ++ticket.sequence;
    ASSERT_EQ(Blame(engine.Compute({.calls = calls, .ticket = ticket})), "ok");
    ASSERT_EQ(Blame(engine.Arrive(ticket, std::nullopt)), "ok");
    ASSERT_EQ(Blame(engine.Arrive(ticket, Hyperparameters())), "ok");
  }
}

void CallAndCancel(TestEngine& engine, const std::stop_token& ended) {
  Arena arena;
  const ComputeRequest request = {.calls = {HeadOf(arena, "cut"), BagsOf(arena, "cut")}};
  for (int turn = 0; !ended.stop_requested(); ++turn) {
    std::stop_source stop;
    auto answers =
        TestEngine::Start(*Computation::Prepare(engine.engine(), request), {stop.get_token()});
    if (answers.wait_for(std::chrono::microseconds(turn * 37 % 2000)) ==
        std::future_status::timeout)
      stop.request_stop();
    const std::string outcome = Blame(answers.get());
    ASSERT_TRUE(outcome == "ok" || outcome == "CANCELLED ") << outcome;
  }
}

TEST(Shards, TrainToOneDevicesBitsBesideCallsThatAreCancelled) {
  for (const Pools::DeviceMaker& devices : {CpuDevices({.threads = 2}), OpaqueDevices()}) {
    TestEngine engine(devices, "cpu:0,cpu:1,cpu:2");
    for (const bool sharded : {false, true}) {
      ASSERT_EQ(Blame(engine.Create({{sharded ? "cut" : "whole"},
                                     {.sharded = sharded},
                                     DType::kFloat32,
                                     {kClasses, 2},
                                     {"normal"}})),
                "ok");
    }
    const std::string at_first = engine.Read("cut");
    {
      const std::jthread caller(
          [&](const std::stop_token& ended) { CallAndCancel(engine, ended); });
      const std::jthread whole([&] { Train(engine, "whole"); });
      Train(engine, "cut");
    }
    EXPECT_TRUE(engine.Read("cut") == engine.Read("whole"));
    EXPECT_FALSE(engine.Read("cut") == at_first);
    for (const Device* device : engine.default_pool().devices) {
      EXPECT_TRUE(Eventually(
          [&] { return device->memory().usage().used == device->memory().usage().resident; }));
    }
  }
}

}  // namespace
}  // namespace lossd::server
