#include <memory>

#include "client/cli/commands.h"
#include "kernels/host_kernels.h"

namespace lossd::cli {
namespace {

// Seeded tensors that are the same on every machine, so that servers' digests can be compared.
class Samples {
 public:
  Tensor Normal(const Shape& shape, DType dtype = DType::kFloat32) {
    return Floats(shape, dtype, kernels::Distribution::kNormal);
  }
  Tensor Uniform(const Shape& shape) {
    return Floats(shape, DType::kFloat32, kernels::Distribution::kUniform);
  }

  static Tensor Below(int64_t bound, const Shape& shape) {
    auto values = std::make_shared<std::vector<int64_t>>(ElementCount(shape));
    for (int64_t i = 0; i < std::ssize(*values); ++i) (*values)[i] = (i * i * 7919 + i / 3) % bound;
    return {DType::kInt64, shape, std::as_bytes(std::span(*values)), values};
  }

 private:
  Tensor Floats(const Shape& shape, DType dtype, kernels::Distribution distribution) {
    const int64_t count = ElementCount(shape);
    auto bytes = std::make_shared<std::vector<std::byte>>(ByteCount(dtype, shape));
    kernels::ReferenceKernels().generate({{bytes->data(), dtype}, count, distribution, ++seed_},
                                         {0, count / kernels::kTile + 1});
    return {dtype, shape, *bytes, bytes};
  }

  uint64_t seed_ = 0;
};

}  // namespace

// Sizes are odd, and span the shapes that kernels treat differently. One head has two chunks.
std::vector<Call> BuiltInCalls() {
  Samples s;
  const std::vector<std::string> both = {"input", "target"};
  const auto pairs = [&] {
    return std::vector<Argument>{{"input", s.Normal({9, 1031})}, {"target", s.Uniform({9, 1031})}};
  };
  return {
      {"cross_entropy",
       {{"input", s.Normal({5, 50'257})}, {"target", Samples::Below(50'257, {5})}},
       {},
       {"input"}},
      {"cross_entropy",
       {{"input", s.Normal({3, 21, 37}, DType::kBfloat16)},
        {"target", s.Uniform({3, 21, 37})},
        {"weight", s.Uniform({21})}},
       {{"label_smoothing", 0.1}},
       both},
      {"nll_loss",
       {{"input", s.Normal({67, 11})}, {"target", Samples::Below(11, {67})}},
       {},
       {"input"}},
      {"kl_div", pairs(), {}, both},
      {"binary_cross_entropy_with_logits", pairs(), {}, both},
      {"mse_loss", pairs(), {}, both},
      {"l1_loss", pairs(), {}, both},
      {"huber_loss", pairs(), {}, both},
      {"triplet_margin_loss",
       {{"anchor", s.Normal({33, 131})},
        {"positive", s.Normal({33, 131})},
        {"negative", s.Normal({33, 131})}},
       {},
       {"anchor", "positive", "negative"}},
      {"batch_hard_triplet_loss",
       {{"input", s.Normal({33, 131})}, {"target", Samples::Below(7, {33})}},
       {},
       {"input"}},
      {"embedding",
       {{"input", Samples::Below(301, {1100})}, {"weight", s.Normal({301, 33}, DType::kFloat16)}},
       {},
       {"weight"}},
      {"embedding_bag",
       {{"input", Samples::Below(301, {65, 17})},
        {"weight", s.Normal({301, 64})},
        {"per_sample_weights", s.Normal({65, 17})}},
       {{"mode", "sum"}},
       {"weight", "per_sample_weights"}},
      {"embedding_bag_collection",
       {{"input", Samples::Below(29, {2, 65, 7})},
        {"weight.0", s.Normal({301, 40})},
        {"weight.1", s.Normal({29, 40})}},
       {{"batch_first", true}},
       {"weight.0", "weight.1"}},
      {"lengths_to_offsets", {{"lengths", Samples::Below(100, {2500})}}},
      {"linear",
       {{"input", s.Normal({67, 1100})},
        {"weight", s.Normal({131, 1100})},
        {"bias", s.Normal({131})}},
       {},
       {"input", "weight", "bias"}},
      {"linear_cross_entropy",
       {{"input", s.Normal({1101, 17})},
        {"linear_weight", s.Normal({301, 17})},
        {"target", Samples::Below(301, {1101})}},
       {},
       {"input", "linear_weight"}},
      {"linear_cross_entropy",
       {{"input", s.Normal({67, 131})},
        {"linear_weight", s.Normal({4301, 131})},
        {"target", Samples::Below(4301, {67})}},
       {{"precision", "medium"}},
       {"input", "linear_weight"}},
      {"linear_log_probs",
       {{"input", s.Normal({7, 17})},
        {"linear_weight", s.Normal({4301, 17})},
        {"target", Samples::Below(4301, {7})}},
       {{"softcap", 5.0}},
       {"input", "linear_weight"}},
      {"linear_topk",
       {{"input", s.Normal({7, 17})}, {"linear_weight", s.Normal({4301, 17})}},
       {{"k", int64_t{10}}, {"normalize", true}}},
      {"linear_kl_div",
       {{"input", s.Normal({7, 17})},
        {"linear_weight", s.Normal({9001, 17})},
        {"teacher_input", s.Normal({7, 5})},
        {"teacher_weight", s.Normal({9001, 5})}},
       {{"temperature", 2.0}},
       {"input", "linear_weight"}},
  };
}

}  // namespace lossd::cli
