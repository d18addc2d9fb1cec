#include "server/runtime/timers.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <optional>
#include <string>
#include <thread>

namespace lossd::server {
namespace {

Timer::Clock::time_point InMilliseconds(int count) {
  return Timer::Clock::now() + std::chrono::milliseconds(count);
}

// Returns once every callback that is due by `time` has returned.
void AwaitTimers(Timer::Clock::time_point time) {
  std::promise<void> ran;
  Timer last([&] { ran.set_value(); });
  last.RunBy(time);
  ran.get_future().wait();
}

TEST(Timers, RunOnceAtTheEarliestTimeThatEachWasGiven) {
  std::string notes;
  Timer a([&] { notes += 'a'; });
  Timer b([&] { notes += 'b'; });
  const Timer unset([&] { notes += 'c'; });
  const Timer::Clock::time_point start = Timer::Clock::now();
  // From a callback, so that none runs before all are set.
  Timer setter([&] {
    for (const int time : {30, 20}) a.RunBy(start + std::chrono::milliseconds(time));
    for (const int time : {10, 40}) b.RunBy(start + std::chrono::milliseconds(time));
  });
  setter.RunBy(start);
  AwaitTimers(InMilliseconds(50));
  EXPECT_EQ(notes, "ba");
}

TEST(Timers, AreNeitherEarlyNorHeldUpByALaterOne) {
  Timer later([] { ADD_FAILURE(); });
  later.RunBy(InMilliseconds(3'600'000));
  for (int i = 0; i < 3; ++i) {
    const Timer::Clock::time_point due = InMilliseconds(10);
    AwaitTimers(due);
    EXPECT_GE(Timer::Clock::now(), due);
  }
}

TEST(Timers, ACallbackCanSetItsOwnAgain) {
  int runs = 0;
  std::promise<void> ended;
  Timer timer([&] { ++runs < 3 ? timer.RunBy(InMilliseconds(1)) : ended.set_value(); });
  timer.RunBy(InMilliseconds(0));
  ended.get_future().wait();
  EXPECT_EQ(runs, 3);
}

TEST(Timers, OneThatIsDestroyedWhileDueNeverRuns) {
  Timer outer([] { Timer([] { ADD_FAILURE(); }).RunBy(InMilliseconds(0)); });
  outer.RunBy(InMilliseconds(0));
  AwaitTimers(InMilliseconds(10));
  AwaitTimers(InMilliseconds(1));
}

TEST(Timers, DestructionWaitsForTheCallbackAndEndsItsRepeats) {
  std::atomic<int> begun = 0;
  std::atomic<int> ended = 0;
  {
    Timer timer([&] {
      ++begun;
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      timer.RunBy(InMilliseconds(0));
      ++ended;
    });
    timer.RunBy(InMilliseconds(0));
    while (begun == 0) std::this_thread::yield();
  }
  const int runs = ended;
  AwaitTimers(InMilliseconds(10));
  EXPECT_EQ(begun, runs);
}

TEST(Timers, ACallbackCanDestroyItsOwnAndKeepsItsCaptures) {
  std::string seen;
  std::optional<Timer> timer;
  timer.emplace([&, captured = std::string(100, 'x'), owned = std::make_unique<Timer>([] {})] {
    timer.reset();
    seen = captured;
  });
  Timer starter([&] { timer->RunBy(InMilliseconds(0)); });
  starter.RunBy(InMilliseconds(0));
  AwaitTimers(InMilliseconds(1));
  AwaitTimers(InMilliseconds(1));
  EXPECT_EQ(seen, std::string(100, 'x'));
}

}  // namespace
}  // namespace lossd::server
