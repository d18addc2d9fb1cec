#include "tests/kernels/case.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "kernels/math/elements.h"

namespace lossd::kernels {

int64_t Case::Size(int64_t most) {
  while (true) {
    const auto size =
        OneOf<int64_t>({0,    1,    2,    3,    4,    5,    10,     16,     31,     33,   65,
                        100,  126,  127,  128,  129,  130,  259,    512,    1021,   1023, 1024,
                        1025, 2050, 3075, 8191, 8192, 8193, 17'410, 50'257, 140'003});
    if (size <= most) return size;
  }
}

std::vector<int64_t> Case::ValuesBelow(int64_t bound, int64_t count) {
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = Below(bound);
  return values;
}

void* Case::FloatsOf(DType type, int64_t count, double lowest, double highest) {
  constexpr double kInf = std::numeric_limits<double>::infinity();
  const int64_t rarity = special_values_ ? OneOf<int64_t>({2, 50, count + 1}) : 0;
  const bool only_finite = OneIn(2);
  const bool coarse = OneIn(4);  // So that values tie.
  Bytes bytes(count * ElementSize(type));
  for (int64_t i = 0; i < count; ++i) {
    const double share =
        coarse ? static_cast<double>(Below(5)) / 4 : static_cast<double>(random_() >> 11) * 0x1p-53;
    double value = lowest + (highest - lowest) * share;
    if (rarity > 0 && OneIn(rarity)) {
      value = only_finite ? OneOf({0.0, -0.0, 1.0, 1e-40, -1e-45, 6e-8, -90.0, 100.0, 65520.0})
                          : OneOf({0.0, kInf, -kInf, -kInf, 3e38, -3e38, 1e300, std::nan("")});
      if (lowest >= 0 && value < 0) value = 0;
    }
    if (type == DType::kFloat64) {
      std::memcpy(&bytes[i * sizeof(value)], &value, sizeof(value));
    } else {
      Store({bytes.data(), type}, i, static_cast<float>(value));
    }
    if (std::isnan(value)) bytes[i * ElementSize(type)] |= std::byte{1};  // Not the canonical one.
  }
  return Place(std::move(bytes), ElementSize(type));
}

FloatsIn Case::Floats(int64_t count, double lowest, double highest) {
  const DType type = OneOf({DType::kFloat32, DType::kFloat32, DType::kFloat32, DType::kBfloat16,
                            DType::kFloat16, DType::kFloat64});
  return {FloatsOf(type, count, lowest, highest), type};
}

float* Case::Floats32(int64_t count, double lowest, double highest) {
  return static_cast<float*>(FloatsOf(DType::kFloat32, count, lowest, highest));
}

IndicesIn Case::Indices(const std::vector<int64_t>& values) {
  while (true) {
    const auto type = static_cast<DType>(static_cast<int>(DType::kInt64) + Below(9));
    const size_t size = ElementSize(type);
    Bytes bytes(values.size() * size);
    bool holds = true;
    for (size_t i = 0; i < values.size() && holds; ++i) {
      std::memcpy(&bytes[i * size], &values[i], size);
      holds = Load(IndicesIn{bytes.data(), type}, static_cast<int64_t>(i)) == values[i];
    }
    if (holds) return {Place(std::move(bytes), size), type};
  }
}

FloatsOut Case::Out(int64_t count) {
  if (OneIn(2)) return {Space<float>(count)};
  return {Space<uint16_t>(count), OneOf({DType::kBfloat16, DType::kFloat16})};
}

Upstream Case::AnyUpstream(int64_t losses) {
  const bool per_loss = OneIn(2);
  return {Floats(per_loss ? losses : 1), per_loss};
}

std::vector<int64_t> Case::Labels(int64_t classes, int64_t rows) {
  std::vector<int64_t> labels = ValuesBelow(std::max<int64_t>(classes, 1), rows);
  for (int64_t& label : labels) {
    if (OneIn(4)) label = OneOf<int64_t>({0, classes - 1, Least(classes - 1, kTile - 1)});
    if (classes == 0 || OneIn(6)) label = kIgnored;
  }
  return labels;
}

void Case::Expect(bool holds, const std::string& claim) const {
  if (!holds) throw std::runtime_error("Seed " + std::to_string(seed_) + " breaks: " + claim + ".");
}

void* Case::Place(Bytes contents, size_t alignment, Promise promise) {
  const size_t lead = OneIn(5) ? alignment * (1 + Below(3)) : 0;
  contents.insert(contents.begin(), lead, std::byte{0});
  blocks_.push_back({backend_.Place(contents), contents.size(), promise});
  return blocks_.back().start + lead;
}

std::vector<Bytes> Case::Finish() {
  std::vector<Bytes> results;
  for (const auto& [start, size, promise] : blocks_) {
    Bytes& bytes =
        results.emplace_back(backend_.Read(start, promise == Promise::kNothing ? 0 : size));
    if (promise != Promise::kBitsButOfNans) continue;
    for (int64_t i = 0; i < std::ssize(bytes) / 4; ++i)
      Store({bytes.data()}, i, Load(FloatsIn{bytes.data()}, i));
  }
  backend_.Clear();
  return results;
}

}  // namespace lossd::kernels
