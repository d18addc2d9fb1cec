#include "server/runtime/phase.h"

#include <gtest/gtest.h>

#include <future>

#include "tests/support/test_engine.h"

namespace lossd::server {
namespace {

class Phases : public testing::Test {
 protected:
  Phases() {
    device.Submit([opened = gate.get_future()](Stream&) { opened.wait(); });
  }

  // Notes its letter at each of its turns, or a "-" if it is cancelled.
  Phase::Task Noting(char letter, int turns) {
    return [=, this](const DeviceTurn& turn) mutable {
      notes += turn.ok() ? letter : '-';
      return turn.ok() && --turns > 0 ? TaskState::kPaused : TaskState::kDone;
    };
  }

  static std::future<void> Start(Phase phase, const Cancellation& cancellation = {}) {
    std::packaged_task<void()> join([] {});
    std::future<void> joined = join.get_future();
    std::move(phase).Run(cancellation, std::move(join));
    return joined;
  }

  TestEngine engine{CpuDevices(), "cpu:0,cpu:1"};
  Device& device = engine.device("cpu:0");
  std::promise<void> gate;
  std::string notes;
};

TEST_F(Phases, APausedTaskLetsOtherPhasesGoFirstButNotTheNextOfItsOwn) {
  Phase first;
  first.Add(device, Noting('a', 3));
  first.Add(device, Noting('b', 1));
  Phase second;
  second.Add(device, Noting('x', 2));
  const std::future<void> joins[] = {Start(std::move(first)), Start(std::move(second))};
  gate.set_value();
  for (const std::future<void>& joined : joins) joined.wait();
  EXPECT_EQ(notes, "axaxab");
}

TEST_F(Phases, TheJoinWaitsForEveryDeviceAndACancellationForNone) {
  const std::stop_source client;
  std::promise<void> elsewhere;
  Phase phase;
  phase.Add(device, Noting('a', 1));
  phase.Add(device, Noting('b', 1));
  phase.Add(engine.device("cpu:1"), [](const DeviceTurn&) { return TaskState::kDone; });
  const std::future<void> joined = Start(std::move(phase), {client.get_token()});
  engine.device("cpu:1").Submit([&](Stream&) { elsewhere.set_value(); });
  elsewhere.get_future().wait();
  EXPECT_EQ(joined.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  client.request_stop();
  EXPECT_EQ(joined.wait_for(std::chrono::seconds(0)), std::future_status::ready);
  EXPECT_EQ(notes, "--");
  gate.set_value();
}

}  // namespace
}  // namespace lossd::server
