#include "kernels/cuda/hard_sums.h"

#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/math/rounding.h"

namespace lossd::kernels::cuda {
namespace {

// Sums lose bits when they are near 2^24, and when a small term meets a huge one, before or after.
double ShapeOf(int line, int64_t k, int64_t depth, double random) {
  const bool is_spike = k == line / 16 * (depth - 1) / 3;
  switch (line % 8) {
    case 0:
      return 1;
    case 1:
      return k < depth / 2 ? 1 : -1;
    case 2:
      return is_spike ? 4000 : 1;
    case 3:
      return is_spike ? 4000 : 3 * random;
    case 4:
      return random;
    case 5:
      return random - 0.5;
    case 6:
      return 1 / (random + 1e-3);
    default:
      return k % 128 == 0 ? 700 + random : 4 * random;
  }
}

// Of the greatest length that rounding can give.
std::vector<int16_t> HardLine(int index, int64_t depth) {
  const double length = index % 16 < 8 ? 4060 : -4060;
  std::mt19937 random(index);
  std::vector<double> shape(depth);
  for (int64_t k = 0; k < depth; ++k)
    shape[k] = ShapeOf(index, k, depth, static_cast<double>(random() % 1024) / 1024);
  const double gain =
      length / std::sqrt(std::inner_product(shape.begin(), shape.end(), shape.begin(), 0.0));
  std::vector<int16_t> line(depth);
  for (int64_t k = 0; k < depth; ++k) {
    const auto integer = static_cast<int>(shape[k] * gain);
    line[k] = static_cast<int16_t>(std::abs(integer) > 2048 ? integer / 2 * 2 : integer);
  }
  return line;
}

}  // namespace

void HardSums::Make(int64_t depth) {
  std::vector<std::vector<int16_t>> integers;
  for (int i = 0; i < kLines; ++i) {
    const std::vector<int16_t>& line = integers.emplace_back(HardLine(i, depth));
    for (int64_t k = 0; k < depth; ++k) lines[i * depth + k] = RoundToFloat16(line[k]);
    for (int j = 0; j <= i; ++j) {
      sums[i * kLines + j] = sums[j * kLines + i] =
          static_cast<float>(std::inner_product(line.begin(), line.end(), integers[j].begin(), 0));
    }
  }
}

}  // namespace lossd::kernels::cuda
