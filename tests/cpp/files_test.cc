// tests/python/test_lossctl.py holds these formats against NumPy's and safetensors' own code.

#include <gtest/gtest.h>

#include <filesystem>
#include <random>

#include "absl/strings/str_cat.h"
#include "common/npy.h"
#include "common/safetensors.h"
#include "common/text.h"

namespace lossd {
namespace {

SharedBytes View(const std::string& text) { return {std::as_bytes(std::span(text))}; }

std::string Safetensors(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, 1);
}

std::string Npy(const std::string& header, size_t data_bytes) {
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header +
         std::string(data_bytes, 1);
}

TEST(Safetensors, RangesMustTileTheData) {
  const auto with_second_at = [](int start, size_t data_bytes) {
    const std::string header = absl::StrCat(
        R"({"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},)",
        R"("b":{"dtype":"U8","shape":[4],"data_offsets":[)", start, ",", start + 4, "]}}");
    return ParseSafetensors(View(Safetensors(header, data_bytes))).ok();
  };
  EXPECT_TRUE(with_second_at(4, 8));
  EXPECT_FALSE(with_second_at(0, 4));
  EXPECT_FALSE(with_second_at(2, 6));
  EXPECT_FALSE(with_second_at(5, 9));
  EXPECT_FALSE(with_second_at(4, 9));
}

TEST(Safetensors, RefusesHeadersThatDisagreeWithTheFile) {
  const auto with = [](const std::string& entry) {
    return ParseSafetensors(View(Safetensors(R"({"x":)" + entry + "}", 8))).ok();
  };
  EXPECT_TRUE(with(R"({"dtype":"F32","shape":[2],"data_offsets":[0,8]})"));
  EXPECT_FALSE(with(R"({"dtype":"F32","shape":[2],"data_offsets":[4,12]})"));
  EXPECT_FALSE(with(R"({"dtype":"F32","shape":[2],"data_offsets":[8,0]})"));
  EXPECT_FALSE(with(R"({"dtype":"F32","shape":[-2],"data_offsets":[0,8]})"));
  EXPECT_FALSE(with(R"({"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]})"));
  EXPECT_FALSE(with(R"({"dtype":"F8_E4M3","shape":[8],"data_offsets":[0,8]})"));
  EXPECT_FALSE(with("3"));
}

TEST(Parsers, NeverReturnBytesOutsideADamagedFile) {
  const std::string originals[] = {
      Safetensors(R"({"x":{"dtype":"I16","shape":[2,3],"data_offsets":[0,12]}})", 12),
      Npy("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n", 12)};
  std::mt19937 random(0);
  int accepted = 0;
  const auto check = [&](const Tensor& tensor) {
    ++accepted;
    EXPECT_EQ(std::ssize(tensor.bytes), ByteCount(tensor.dtype, tensor.shape));
    EXPECT_LE(tensor.bytes.size(), 12U);
  };
  for (int round = 0; round < 20'000; ++round) {
    std::string file = originals[round % 2];
    const std::string_view likely = "0123456789,-[]()\"'{}: ";
    const size_t position = random() % file.size();
    file[position] =
        random() % 2 == 0 ? likely[random() % likely.size()] : static_cast<char>(random());
    if (random() % 8 == 0) file.resize(random() % file.size());
    if (const auto tensor = ParseNpy(View(file)); tensor.ok()) check(*tensor);
    if (const auto tensors = ParseSafetensors(View(file)); tensors.ok()) {
      for (const auto& [name, tensor] : *tensors) check(tensor);
    }
  }
  EXPECT_GT(accepted, 1000);
}

TEST(WriteFile, LeavesNothingBehindWhenItFails) {
  const auto folder =
      std::filesystem::path(testing::TempDir()) / ("lossd" + std::to_string(getpid()));
  std::filesystem::create_directories(folder / "taken");
  EXPECT_FALSE(WriteFile(folder / "taken", {}).ok());
  EXPECT_EQ(std::filesystem::remove_all(folder), 2U);
}

TEST(Text, SizesReadAsPeopleWriteThem) {
  EXPECT_EQ(ParseBytes("256MiB"), 256 << 20);
  EXPECT_EQ(ParseBytes(" 1.5 gib "), 3 << 29);
  EXPECT_EQ(ParseBytes("2Mi"), 2 << 20);
  EXPECT_EQ(ParseBytes("2GB"), 2'000'000'000);
  EXPECT_EQ(ParseBytes("4096"), 4096);
  for (const char* bad : {"", "MiB", "-1", "5iB", "nan", "1e30", "1,5GB", "12 parsecs"}) {
    EXPECT_EQ(ParseBytes(bad), std::nullopt) << bad;
  }
}

TEST(Text, ClippingKeepsWholeCharactersAndBothEnds) {
  EXPECT_EQ(Clip("aéééééééz", 11), "aé...éz");
  EXPECT_EQ(Clip("two\nlines"), "two?lines");
}

TEST(Text, OnlyNearNamesAreSuggested) {
  EXPECT_EQ(SuggestName("wieght", {"input", "weight"}), "did you mean 'weight'?");
  EXPECT_EQ(SuggestName("logits", {"input", "weight"}), "use 'input' or 'weight'.");
  EXPECT_EQ(SuggestName("c", {"a", "b"}), "use 'a' or 'b'.");
}

}  // namespace
}  // namespace lossd
