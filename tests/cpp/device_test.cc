#include <gtest/gtest.h>

#include <barrier>
#include <future>
#include <latch>
#include <vector>

#include "server/devices/thread_team.h"
#include "tests/support/opaque_device.h"

namespace lossd::server {
namespace {

TEST(CpuDevice, RunsAJobOnTheCallersThreadOnlyWhileItIsIdleAndThenAlone) {
  const std::unique_ptr<Device> device = MakeCpuDevice("cpu:0", {});
  std::promise<void> started;
  std::future<void> queued = started.get_future();
  std::promise<void> release;
  EXPECT_TRUE(device->TryRunHere([&](Stream&) {
    EXPECT_FALSE(device->TryRunHere([](Stream&) {}));
    device->Submit(
        [started = std::move(started), released = release.get_future()](Stream&) mutable {
          started.set_value();
          released.wait();
        });
    EXPECT_EQ(queued.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  }));
  queued.wait();
  EXPECT_FALSE(device->TryRunHere([](Stream&) {}));
  release.set_value();
}

TEST(MemoryBudget, EveryPartOfAReservationComesBack) {
  const auto budget = std::make_shared<MemoryBudget>("cpu:0", 100);
  Reservation part;
  {
    Reservation whole = *budget->Reserve(100);
    part = whole.Split(30);
    part.MarkResident();
    part.MarkResident();
    EXPECT_EQ(budget->usage().used, 100);
  }
  EXPECT_EQ(budget->usage().used, 30);
  EXPECT_EQ(budget->usage().resident, 30);
  part = Reservation();
  EXPECT_EQ(budget->usage().used, 0);
  EXPECT_EQ(budget->usage().resident, 0);
}

TEST(ThreadTeam, RunsEachTaskOnceOnAThreadOfItsOwnNumber) {
  ThreadTeam team(4);
  for (int round = 0; round < 2000; ++round) {
    const int count = round % 9;
    std::vector<std::atomic<int>> runs(count);
    const int threads = team.size() - round / 9 % team.size();
    std::vector<std::atomic<int>> users(std::min(count, threads));
    team.Run(count, threads, [&](int64_t index, int thread) {
      EXPECT_EQ(++users.at(thread), 1);
      std::this_thread::yield();
      ++runs.at(index);
      --users.at(thread);
    });
    for (const auto& run : runs) ASSERT_EQ(run, 1);
  }
}

TEST(ThreadTeam, GivesEachThreadTheSameShareWhileNoneFallsBehind) {
  ThreadTeam team(4);
  std::barrier in_step(team.size());
  for (int round = 0; round < 20; ++round) {
    team.Run(8, team.size(), [&](int64_t index, int thread) {
      EXPECT_EQ(thread, index / 2);
      in_step.arrive_and_wait();
    });
  }
}

TEST(ThreadTeam, TakesOverTheShareOfAThreadThatIsHeldUp) {
  ThreadTeam team(2);
  std::latch others(7);
  std::atomic<int> runs = 0;
  team.Run(8, team.size(), [&](int64_t index, int /*thread*/) {
    index == 0 ? others.wait() : others.count_down();
    ++runs;
  });
  EXPECT_EQ(runs, 8);
}

// The other tests lean on these two.
TEST(OpaqueDeviceDeathTest, CatchesTheHostTouchingItsMemoryAndAWritePastTheEnd) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  OpaqueDevice device("cpu:0", {});
  BufferPtr buffer = *device.ReserveAndAllocate(4);
  EXPECT_DEATH(*static_cast<volatile std::byte*>(buffer->address()) = {}, "");
  const std::byte bytes[5] = {};
  EXPECT_DEATH(
      {
        if (device.Upload(bytes, *buffer, 0).ok()) buffer.reset();
      },
      "");
}

}  // namespace
}  // namespace lossd::server
