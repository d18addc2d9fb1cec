#include "tests/support/random_calls.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "kernels/math/elements.h"

// Each statement draws at most once, outside braces: C++ fixes no order for a call's arguments.

namespace lossd::server {

RandomCalls::RandomCalls(uint64_t seed) : random_(seed), with_special_values_(seed % 3 == 0) {}

Call RandomCalls::Make(const std::string& op) {
  const std::map<std::string, Call (RandomCalls::*)()> makers = {
      {"cross_entropy", &RandomCalls::CrossEntropy},
      {"kl_div", &RandomCalls::KlDiv},
      {"embedding", &RandomCalls::Embedding},
      {"embedding_bag", &RandomCalls::EmbeddingBag},
      {"embedding_bag_collection", &RandomCalls::EmbeddingBagCollection},
      {"lengths_to_offsets", &RandomCalls::LengthsToOffsets},
      {"linear", &RandomCalls::Linear},
      {"nll_loss", &RandomCalls::NllLoss},
      {"binary_cross_entropy_with_logits", &RandomCalls::BinaryCrossEntropy},
      {"mse_loss", &RandomCalls::MseLoss},
      {"l1_loss", &RandomCalls::L1Loss},
      {"huber_loss", &RandomCalls::HuberLoss},
      {"triplet_margin_loss", &RandomCalls::TripletMarginLoss},
      {"batch_hard_triplet_loss", &RandomCalls::BatchHardTripletLoss},
      {"linear_cross_entropy", &RandomCalls::LinearCrossEntropy},
      {"linear_log_probs", &RandomCalls::LinearLogProbs},
      {"linear_topk", &RandomCalls::LinearTopk},
      {"linear_kl_div", &RandomCalls::LinearKlDiv}};
  return (this->*makers.at(op))();
}

int64_t RandomCalls::Size(int64_t most) {
  while (true) {
    const auto size =
        OneOf<int64_t>({0,   1,   2,   3,   7,    8,    9,    15,   16,   17,   49,
                        127, 128, 129, 530, 1023, 1024, 1025, 1600, 2049, 7000, 50'257});
    if (size <= most) return size;
  }
}

InlineTensor RandomCalls::Floats(const Shape& shape, DType dtype, double lowest, double highest) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const int64_t count = ElementCount(shape);
  // From nearly every element to about one in the tensor, so that not every sum is NaN.
  const int64_t rarity = with_special_values_ ? OneOf<int64_t>({2, 50, count + 1}) : 0;
  const bool only_finite = OneIn(2);
  std::vector<double> values(count);
  for (double& value : values) {
    value = lowest + (highest - lowest) * static_cast<double>(random_() >> 11) * 0x1p-53;
    if (rarity == 0 || !OneIn(rarity)) continue;
    value = only_finite ? OneOf({0.0, -0.0, 1.0, 1e-40, -1e-45, 6e-8, -90.0, 100.0, 65520.0})
                        : OneOf({0.0, kInfinity, -kInfinity, -kInfinity, 3e38, -3e38, 1e300,
                                 std::nan("0x123456789abc"), -std::nan("")});
    if (lowest >= 0 && value < 0) value = 0;
  }
  if (dtype == DType::kFloat64) return arena_.Make(dtype, shape, values);
  if (dtype == DType::kFloat32) return arena_.Floats(shape, {values.begin(), values.end()});
  std::vector<uint16_t> halves(count);
  for (int64_t i = 0; i < count; ++i) {
    kernels::Store({halves.data(), dtype}, i, static_cast<float>(values[i]));
    if (std::isnan(values[i])) halves[i] |= 0x8001;  // Not the canonical one.
  }
  return arena_.Make(dtype, shape, halves);
}

InlineTensor RandomCalls::AnyFloats(const Shape& shape, double lowest, double highest) {
  const DType dtype = OneOf({DType::kFloat32, DType::kFloat32, DType::kFloat32, DType::kBfloat16,
                             DType::kFloat16, DType::kFloat64});
  return Floats(shape, dtype, lowest, highest);
}

InlineTensor RandomCalls::Indices(const Shape& shape, const std::vector<int64_t>& values) {
  if (OneIn(2)) return arena_.Indices(shape, values);
  return arena_.Make(DType::kInt32, shape, std::vector<int32_t>(values.begin(), values.end()));
}

std::vector<int64_t> RandomCalls::ValuesBelow(int64_t bound, int64_t count) {
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = Below(bound);
  return values;
}

void RandomCalls::AskForGradients(Call& call, const std::vector<std::string>& names,
                                  const Shape& output_shape) {
  for (const std::string& name : names) {
    if (FindNamed(call.arguments, name) != nullptr && !OneIn(4)) call.wrt.push_back(name);
  }
  if (!call.wrt.empty() && !OneIn(4)) call.grad_output = {.source = AnyFloats(output_shape)};
}

Call RandomCalls::Lookup(const std::string& op, const Shape& input_shape, int64_t width) {
  const int64_t rows = 1 + Size(kMostElements / (width + 1));
  Call call = {
      .op = op,
      .arguments = {{"input", Indices(input_shape, ValuesBelow(rows, ElementCount(input_shape)))},
                    {"weight", AnyFloats({rows, width})}},
      .options = {{"scale_grad_by_freq", OneIn(3)}}};
  if (OneIn(3)) call.options["padding_idx"] = Below(2 * rows) - rows;
  return call;
}

Call RandomCalls::Embedding() {
  const int64_t width = Size(kMostElements);
  const int64_t count = Size(kMostElements / (width + 1));
  Call call = Lookup("embedding", {count}, width);
  AskForGradients(call, {"weight"}, {count, width});
  return call;
}

Call RandomCalls::EmbeddingBag() {
  const int64_t width = Size(kMostElements);
  const int64_t bags = Size(kMostElements / (width + 1) / 4);
  const int64_t longest = Size(kMostElements / (width + 1) / std::max<int64_t>(bags, 1));
  const std::string bounds = OneOf({"offsets", "all offsets", "lengths", "rows"});
  const std::vector<int64_t> lengths = ValuesBelow(longest + 1, bags);
  std::vector<int64_t> offsets(bags + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  const Shape input_shape = bounds == "rows" ? Shape{bags, longest} : Shape{offsets.back()};

  Call call = Lookup("embedding_bag", input_shape, width);
  if (bounds == "offsets") offsets.pop_back();
  if (bounds == "lengths") {
    call.arguments.push_back({"lengths", Indices({bags}, lengths)});
  } else if (bounds != "rows") {
    call.arguments.push_back({"offsets", Indices({std::ssize(offsets)}, offsets)});
    call.options["include_last_offset"] = bounds == "all offsets";
  }
  const std::string mode = OneOf({"sum", "sum", "mean", "max"});
  call.options["mode"] = mode;
  if (mode == "max") call.options.erase("scale_grad_by_freq");
  if (mode == "sum" && OneIn(2))
    call.arguments.push_back({"per_sample_weights", AnyFloats(input_shape)});
  AskForGradients(call, {"weight", "per_sample_weights"}, {bags, width});
  return call;
}

Call RandomCalls::EmbeddingBagCollection() {
  constexpr int64_t kMostEach = kMostElements / 32;
  const int64_t tables = 1 + Below(5);
  const int64_t width = Size(kMostEach);
  const int64_t bags = Size(kMostEach / (width + 1));
  const int64_t longest = Size(kMostEach / (width + 1) / std::max<int64_t>(bags, 1));
  const bool is_jagged = !OneIn(3);
  const DType dtype = OneOf({DType::kFloat32, DType::kFloat32, DType::kBfloat16, DType::kFloat64});
  const std::string mode = OneOf({"sum", "sum", "mean"});
  const bool batch_first = OneIn(2);
  Call call = {
      .op = "embedding_bag_collection",
      .options = {{"mode", mode}, {"batch_first", batch_first}, {"scale_grad_by_freq", OneIn(3)}}};
  if (OneIn(3)) call.options["padding_idx"] = Below(2) - 1;
  std::vector<std::string> differentiable = {"per_sample_weights"};
  std::vector<int64_t> lengths;
  std::vector<int64_t> indices;
  for (int64_t table = 0; table < tables; ++table) {
    const int64_t rows = 1 + Size(kMostEach / (width + 1));
    differentiable.push_back("weight." + std::to_string(table));
    call.arguments.push_back({differentiable.back(), Floats({rows, width}, dtype, -4, 4)});
    for (int64_t bag = 0; bag < bags; ++bag) {
      lengths.push_back(is_jagged ? Below(longest + 1) : longest);
      std::ranges::copy(ValuesBelow(rows, lengths.back()), std::back_inserter(indices));
    }
  }
  const Shape input_shape = is_jagged ? Shape{std::ssize(indices)} : Shape{tables, bags, longest};
  call.arguments.push_back({"input", Indices(input_shape, indices)});
  if (is_jagged) call.arguments.push_back({"lengths", Indices({tables, bags}, lengths)});
  if (mode == "sum" && OneIn(2))
    call.arguments.push_back({"per_sample_weights", AnyFloats(input_shape)});
  AskForGradients(call, differentiable,
                  batch_first ? Shape{bags, tables, width} : Shape{tables, bags, width});
  return call;
}

Call RandomCalls::LengthsToOffsets() {
  const int64_t count = Size(kMostElements);
  const Shape shape = OneIn(2) ? Shape{count} : Shape{count, 1};
  return {.op = "lengths_to_offsets",
          .arguments = {{"lengths", Indices(shape, ValuesBelow(1 << 20, count))}}};
}

Call RandomCalls::Linear() {
  // Enough to be split over three threads.
  constexpr int64_t kMostFmas = 8'000'000;
  Shape sizes = {Size(kMostElements)};
  sizes.push_back(Size(kMostElements / (sizes[0] + 1)));
  sizes.push_back(Size(std::min(kMostFmas / (sizes[0] + 1) / (sizes[1] + 1),
                                kMostElements / std::max({sizes[0], sizes[1], int64_t{1}}))));
  std::rotate(sizes.begin(), sizes.begin() + Below(3), sizes.end());
  const int64_t rows = sizes[0];
  const int64_t inputs = sizes[1];
  const int64_t outputs = sizes[2];
  Call call = {.op = "linear",
               .arguments = {{"input", AnyFloats({rows, inputs})},
                             {"weight", AnyFloats({outputs, inputs})}}};
  if (!OneIn(3)) call.arguments.push_back({"bias", AnyFloats(OneIn(5) ? Shape{} : Shape{outputs})});
  AskForGradients(call, {"input", "weight", "bias"}, {rows, outputs});
  return call;
}

}  // namespace lossd::server
