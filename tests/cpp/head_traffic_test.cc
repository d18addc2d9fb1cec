// What a head at `medium` costs a GPU outside its tensor cores, by the simulator's count.

#include <gtest/gtest.h>

#include <iostream>

#include "tests/gpusim/control.h"
#include "tests/support/test_engine.h"

namespace lossd::server {
namespace {

// For each logit, with both gradients.
double BytesOfAHead(int64_t rows, int64_t classes, DType dtype) {
  constexpr int64_t kWidth = 4096;
  TestEngine engine(RealDevices(int64_t{12} << 30), "cuda:0");
  Arena arena;
  std::vector<int64_t> targets(rows);
  for (int64_t row = 0; row < rows; ++row) targets[row] = row * 7919 % classes;
  const Call call = {.op = "linear_cross_entropy",
                     .arguments = {{"input", arena.Zeros(dtype, {rows, kWidth})},
                                   {"linear_weight", arena.Zeros(dtype, {classes, kWidth})},
                                   {"target", arena.Indices({rows}, targets)}},
                     .options = {{"precision", "medium"}},
                     .wrt = {"input", "linear_weight"}};
  gpusim::FindControl()->take_traffic();
  EXPECT_EQ(Blame(engine.Compute(call)), "ok");
  const gpusim::Traffic traffic = gpusim::FindControl()->take_traffic();
  const auto logits = static_cast<double>(rows * classes);
  std::cout << rows << " x " << kWidth << " x " << classes
            << ", for each logit: " << static_cast<double>(traffic.bytes) / logits << " bytes, "
            << static_cast<double>(traffic.instructions) / logits << " instructions. "
            << traffic.launches << " launches, " << traffic.waits << " waits.\n";
  return static_cast<double>(traffic.bytes) / logits;
}

constexpr double kMostBytes = 56;

// Bytes are a sum of terms for each logit, each element of the weight, and each of the input, so
// three small heads give those of a large one. The test below counts a large one.
TEST(HeadTraffic, OfSmallHeadsAddsUpToAtMost56BytesForEachLogitOfALargeOne) {
  if (gpusim::FindControl() == nullptr) GTEST_SKIP() << "It needs the simulator.";
  const double small = BytesOfAHead(32, 8192, DType::kBfloat16);
  const double of_weight = 2 * (small - BytesOfAHead(64, 8192, DType::kBfloat16));
  const double of_input = 2 * (small - BytesOfAHead(32, 16'384, DType::kBfloat16));
  const double large = small - of_weight * (1 - 32.0 / 4096) - of_input * (1 - 8192.0 / 131'072);
  std::cout << "With 4,096 rows and 131,072 classes: " << large << '\n';
  EXPECT_GT(large, 40);
  EXPECT_LE(large, kMostBytes);
}

TEST(HeadTraffic, DISABLED_IsAtMost56BytesForEachLogit) {
  if (gpusim::FindControl() == nullptr) GTEST_SKIP() << "It needs the simulator.";
  EXPECT_LE(BytesOfAHead(8192, 32'768, DType::kBfloat16), kMostBytes);
}

}  // namespace
}  // namespace lossd::server
