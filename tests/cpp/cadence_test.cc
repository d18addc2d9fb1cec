#include "server/training/cadence.h"

#include <gtest/gtest.h>

#include <cctype>

namespace lossd::server {
namespace {

// A letter is a group: in lower case its backward pass, and in upper case its step. Gives the loop
// with a "|" wherever a timed checkpoint may fall.
std::string WithGaps(const std::string& loop) {
  const Cadence::Clock::time_point now = Cadence::Clock::now();
  Cadence cadence;
  for (const char letter : loop) cadence.Join({static_cast<char>(std::tolower(letter))});
  Cadence::Groups holders;
  std::string marked;
  for (const char letter : loop) {
    const std::string group = {static_cast<char>(std::tolower(letter))};
    if (letter == group[0]) {
      cadence.Backward(group);
      holders.insert(group);
    } else {
      cadence.Step(group, now);
      holders.erase(group);
    }
    marked += letter;
    if (!cadence.IsBetweenSteps(holders, now)) marked += '|';
  }
  return marked;
}

TEST(Cadence, OneOptimizerIsNeverBetweenSteps) { EXPECT_EQ(WithGaps("aAaaA"), "a|A|a|a|A|"); }

TEST(Cadence, NoGapPartsTheStepsOfOneBackwardPass) {
  EXPECT_EQ(WithGaps("abABabAB"), "a|b|AB|a|b|AB|");
}

// The generator's pass leaves the discriminator a gradient, which a step might yet apply.
TEST(Cadence, NorADiscriminatorsFromItsGenerators) {
  EXPECT_EQ(WithGaps("dDdgGdDdgG"), "d|DdgGd|DdgG");
}

TEST(Cadence, ATrainerThatHasLongStoodStillHasFinished) {
  const Cadence::Clock::time_point start = Cadence::Clock::now();
  Cadence cadence;
  cadence.Join("a");
  cadence.Join("b");
  cadence.Step("a", start);
  EXPECT_TRUE(cadence.IsBetweenSteps({}, start + std::chrono::seconds(29)));
  EXPECT_FALSE(cadence.IsBetweenSteps({}, start + std::chrono::seconds(31)));
  EXPECT_TRUE(cadence.IsBetweenSteps({"b"}, start + std::chrono::minutes(9)));
  EXPECT_FALSE(cadence.IsBetweenSteps({"b"}, start + std::chrono::minutes(11)));
}

}  // namespace
}  // namespace lossd::server
