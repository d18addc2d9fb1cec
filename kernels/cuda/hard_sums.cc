#include "kernels/cuda/hard_sums.h"

#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/math/rounding.h"

namespace lossd::kernels::cuda {
namespace {

// Lines of the greatest length that rounding can give. Sums lose bits when they are near 2^24, and
// when a small term meets a huge one, before it or after it.
std::vector<int> HardLine(int index, std::minstd_rand& random) {
  constexpr double kLength = 4060;
  constexpr int kDepth = HardSums::kDepth;
  const auto draw = [&] { return static_cast<double>(random() % 1024) / 1024; };
  const int spike = index / 16 * (kDepth - 1) / 3;
  std::vector<double> shape(kDepth);
  for (int k = 0; k < kDepth; ++k) {
    const double shapes[] = {1,
                             k < kDepth / 2 ? 1.0 : -1.0,
                             k == spike ? 4000.0 : 1.0,
                             k == spike ? 4000.0 : 3 * draw(),
                             draw(),
                             draw() - 0.5,
                             std::ldexp(1 + draw(), static_cast<int>(12 * draw() * draw())),
                             k % 128 == 0 ? 700 + draw() : 4 * draw()};
    shape[k] = shapes[index % 8] * (index % 16 < 8 ? 1 : -1);
  }
  const double gain =
      kLength / std::sqrt(std::inner_product(shape.begin(), shape.end(), shape.begin(), 0.0));
  std::vector<int> line;
  for (const double value : shape) {
    const auto integer = static_cast<int>(value * gain);
    line.push_back(std::abs(integer) > 2048 ? integer / 2 * 2 : integer);
  }
  return line;
}

}  // namespace

const HardSums& HardSums::Get() {
  static const HardSums* const kSums = [] {
    auto* const hard = new HardSums;
    std::minstd_rand random;  // NOLINT(cert-msc32-c, cert-msc51-cpp): the same at every start.
    std::vector<std::vector<int>> integers;
    for (int i = 0; i < kLines; ++i) {
      const std::vector<int>& line = integers.emplace_back(HardLine(i, random));
      for (int k = 0; k < kDepth; ++k)
        hard->lines[i][k] = RoundToFloat16(static_cast<float>(line[k]));
      for (int j = 0; j <= i; ++j) {
        hard->sums[i][j] = hard->sums[j][i] = static_cast<float>(
            std::inner_product(line.begin(), line.end(), integers[j].begin(), 0));
      }
    }
    return hard;
  }();
  return *kSums;
}

}  // namespace lossd::kernels::cuda
