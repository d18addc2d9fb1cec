#include "lossd/tensor.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lossd {
namespace {

// By the number of the type.
constexpr std::array<std::string_view, 14> kNames = {
    "",      "float32", "bfloat16", "float16", "float64", "int64", "int32",
    "int16", "int8",    "uint64",   "uint32",  "uint16",  "uint8", "bool"};

}  // namespace

std::string_view DTypeName(DType type) {
  const auto number = static_cast<size_t>(type);
  return number < kNames.size() ? kNames[number] : "";
}

std::optional<DType> ParseDType(std::string_view name) {
  const auto* found = std::find(kNames.begin() + 1, kNames.end(), name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<DType>(found - kNames.begin());
}

int64_t ElementCount(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0) return kTooLarge;
    if (__builtin_mul_overflow(count, size, &count) || count > kTooLarge) count = kTooLarge;
  }
  return count;
}

int64_t ByteCount(DType type, std::span<const int64_t> shape) {
  return std::min(kTooLarge, ElementCount(shape) * ElementSize(type));
}

std::string FormatShape(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ","), "]");
}

std::string FormatType(DType type, std::span<const int64_t> shape) {
  const std::string_view name = DTypeName(type);
  return std::string(name.empty() ? "?" : name) + FormatShape(shape);
}

}  // namespace lossd
