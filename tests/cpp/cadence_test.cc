#include "server/training/cadence.h"

#include <gtest/gtest.h>

#include <cctype>
#include <utility>

namespace lossd::server {
namespace {

// A letter is a group: in lower case its backward pass, and in upper case its step. Gives the loop
// with a "|" before each step that a timed checkpoint may come before.
std::string WithGaps(const std::string& loop) {
  const Cadence::Clock::time_point now = Cadence::Clock::now();
  Cadence cadence;
  for (const char letter : loop) cadence.Join({static_cast<char>(std::tolower(letter))});
  Cadence::Groups holders;
  std::string marked;
  bool has_gap = false;
  for (const char letter : loop) {
    const std::string group = {static_cast<char>(std::tolower(letter))};
    has_gap |= !cadence.IsBetweenSteps(holders, {}, now);
    if (letter == group[0]) {
      cadence.Backward();
      holders.insert(group);
    } else {
      if (std::exchange(has_gap, false) || !cadence.IsBetweenSteps(holders, {group}, now))
        marked += '|';
      cadence.Step(group, now);
      holders.erase(group);
    }
    marked += letter;
  }
  return marked;
}

TEST(Cadence, OneOptimizerIsNeverBetweenSteps) { EXPECT_EQ(WithGaps("aAaaAA"), "a|Aaa|A|A"); }

TEST(Cadence, NoGapPartsTheStepsOfOneBackwardPass) {
  EXPECT_EQ(WithGaps("abABabAB"), "ab|ABab|AB");
}

TEST(Cadence, NorADiscriminatorsFromItsGenerators) {
  EXPECT_EQ(WithGaps("dDdgGdDdgG"), "d|DdgGd|DdgG");
  EXPECT_EQ(WithGaps("dDdDdgGdDdDdgG"), "d|Dd|DdgGd|Dd|DdgG");
}

TEST(Cadence, TasksThatTakeTurnsWithOneTrunkLeaveGaps) {
  EXPECT_EQ(WithGaps("taTAtbTBtaTAtbTB"), "ta|TAtb|TBta|TAtb|TB");
  EXPECT_EQ(WithGaps("taATtbBTtaATtbBT"), "ta|ATtbBTta|ATtb|BT");
}

TEST(Cadence, ATrainerThatHasLongStoodStillHasFinished) {
  const Cadence::Clock::time_point start = Cadence::Clock::now();
  Cadence cadence;
  cadence.Join("a");
  cadence.Join("b");
  cadence.Step("a", start);
  EXPECT_TRUE(cadence.IsBetweenSteps({}, {}, start + std::chrono::seconds(29)));
  EXPECT_FALSE(cadence.IsBetweenSteps({}, {}, start + std::chrono::seconds(31)));
  EXPECT_TRUE(cadence.IsBetweenSteps({"b"}, {}, start + std::chrono::minutes(9)));
  EXPECT_FALSE(cadence.IsBetweenSteps({"b"}, {}, start + std::chrono::minutes(11)));
}

}  // namespace
}  // namespace lossd::server
