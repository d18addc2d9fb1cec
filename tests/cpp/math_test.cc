#include <gtest/gtest.h>

#include <cmath>
#include <iostream>

#include "kernels/math/exp_log.h"
#include "kernels/math/random.h"
#include "kernels/math/rounding.h"
#include "kernels/reference/row_sum.h"

namespace lossd::kernels {
namespace {

// The bounds that docs/numerics.md states.
constexpr double kExpUlps = 1.0;
constexpr double kLogUlps = 1.0;
constexpr double kTanhUlps = 2.0;

double UlpsFrom(double exact, float value) {
  if (exact == 0) return value == 0 ? 0 : HUGE_VAL;
  const double error = std::abs(value - exact) / std::ldexp(1.0, std::ilogb(exact) - 23);
  return std::isnan(error) ? HUGE_VAL : error;
}

void ExpectBounds(uint32_t stride) {
  double worst_exp = 0;
  double worst_log = 0;
  double worst_tanh = 0;
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += stride) {
    const float x = FromBits(static_cast<uint32_t>(bits));
    if (x >= kExpLowest && x <= kExpHighest) {
      worst_exp = std::max(worst_exp, UlpsFrom(std::exp(double{x}), Exp(x)));
    }
    if (x > 0 && x < kInfinity)
      worst_log = std::max(worst_log, UlpsFrom(std::log(double{x}), Log(x)));
    if (IsNumber(x)) worst_tanh = std::max(worst_tanh, UlpsFrom(std::tanh(double{x}), Tanh(x)));
  }
  std::cout << "worst errors: exp " << worst_exp << " ulp, log " << worst_log << " ulp, tanh "
            << worst_tanh << " ulp\n";
  EXPECT_LE(worst_exp, kExpUlps);
  EXPECT_LE(worst_log, kLogUlps);
  EXPECT_LE(worst_tanh, kTanhUlps);
}

TEST(ExpLog, StayInsideTheirBoundsOnASampleOfAllFloats) { ExpectBounds(251); }

TEST(ExpLog, DISABLED_StayInsideTheirBoundsAtEveryFloat) { ExpectBounds(1); }

TEST(ExpLog, EdgeValuesAreExact) {
  EXPECT_EQ(Exp(0.0F), 1.0F);
  EXPECT_EQ(Exp(-0.0F), 1.0F);
  EXPECT_EQ(ToBits(Exp(-kInfinity)), 0U);
  EXPECT_EQ(ToBits(Exp(std::nextafter(kExpLowest, -kInfinity))), 0U);
  EXPECT_LT(Exp(kExpHighest), kInfinity);
  EXPECT_EQ(Exp(std::nextafter(kExpHighest, kInfinity)), kInfinity);
  EXPECT_EQ(Exp(kInfinity), kInfinity);
  EXPECT_TRUE(std::isnan(Exp(NAN)));

  EXPECT_EQ(ToBits(Log(1.0F)), 0U);
  EXPECT_EQ(Log(0.0F), -kInfinity);
  EXPECT_EQ(Log(-0.0F), -kInfinity);
  EXPECT_EQ(Log(kInfinity), kInfinity);
  EXPECT_FLOAT_EQ(Log(0x1p-149F), -149 * std::log(2.0F));
  EXPECT_TRUE(std::isnan(Log(-1.0F)));
  EXPECT_TRUE(std::isnan(Log(NAN)));

  EXPECT_EQ(ToBits(Tanh(-0.0F)), ToBits(-0.0F));
  EXPECT_EQ(Tanh(-kInfinity), -1.0F);
  EXPECT_TRUE(std::isnan(Tanh(NAN)));
}

// Between each two neighbours of a 16-bit type: just below the middle, on it, and just above.
template <class Widen, class Round>
void ExpectTiesToEven(uint32_t infinity, float first_too_large, Widen widen, Round round) {
  for (const uint32_t sign : {0U, 0x8000U}) {
    for (uint32_t low = sign; low < (sign | infinity); ++low) {
      const float below = widen(low);
      const float above = widen(low + 1);
      const float middle =
          std::isinf(above) ? std::copysign(first_too_large, above) : below + (above - below) / 2;
      ASSERT_EQ(round(below), low);
      ASSERT_EQ(round(std::nextafter(middle, below)), low);
      ASSERT_EQ(round(middle), low + low % 2);
      ASSERT_EQ(round(std::nextafter(middle, above)), low + 1);
    }
  }
}

TEST(Rounding, Float16GoesToNearestEven) {
  EXPECT_EQ(FromFloat16(0x0001), 0x1p-24F);
  EXPECT_EQ(FromFloat16(0x3c00), 1.0F);
  EXPECT_EQ(FromFloat16(0xfbff), -65504.0F);
  EXPECT_EQ(RoundToFloat16(-NAN), 0x7e00);
  ExpectTiesToEven(
      0x7c00, 65520.0F, [](uint16_t x) { return FromFloat16(x); },
      [](float x) { return RoundToFloat16(x); });
}

TEST(Rounding, Bfloat16GoesToNearestEven) {
  EXPECT_EQ(RoundToBfloat16(FromBits(0xffffffff)), 0x7fc0U);
  ExpectTiesToEven(
      0x7f80, 0x1.ffp127F, [](uint16_t x) { return FromBfloat16(x); },
      [](float x) { return RoundToBfloat16(x); });
}

TEST(Threefry, MatchesThePublishedVectors) {
  const auto run = [](uint32_t low, uint32_t high, uint64_t key) {
    const Words<uint32_t> words = Threefry(Words<uint32_t>{low, high}, key);
    return std::pair(words.low, words.high);
  };
  EXPECT_EQ(run(0, 0, 0), std::pair(0x6b200159U, 0x99ba4efeU));
  EXPECT_EQ(run(UINT32_MAX, UINT32_MAX, UINT64_MAX), std::pair(0x1cb996fcU, 0xbb002be7U));
  EXPECT_EQ(run(0x243f6a88, 0x85a308d3, 0x0370734413198a2e), std::pair(0xc4923a9cU, 0x483df7a0U));
}

// Ones that meet each other before they meet 2^24 count; a one that meets it alone is lost.
float SumWithOnesAt(int64_t first, int64_t second) {
  const auto term = [=](int64_t i) {
    return i == 0 ? 0x1p24F : (i == first || i == second ? 1.0F : 0.0F);
  };
  return reference::RowSum(7 * int64_t{kTile}, term) - 0x1p24F;
}

TEST(RowSum, AddsInTheDocumentedOrder) {
  EXPECT_EQ(SumWithOnesAt(128, 256), 0);        // The same lane as the large term, in turn.
  EXPECT_EQ(SumWithOnesAt(1, 129), 2);          // Another lane.
  EXPECT_EQ(SumWithOnesAt(32, 96), 2);          // Lanes 64 apart meet first,
  EXPECT_EQ(SumWithOnesAt(2, 3), 0);            // and neighbours last.
  EXPECT_EQ(SumWithOnesAt(1024, 2048), 0);      // Tile 1 pairs with tile 0,
  EXPECT_EQ(SumWithOnesAt(2048, 3072), 2);      // and 2 with 3.
  EXPECT_EQ(SumWithOnesAt(4096, 6 * 1024), 2);  // The odd tile joins 4 and 5.
}

}  // namespace
}  // namespace lossd::kernels
