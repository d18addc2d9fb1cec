#ifndef LOSSD_TESTS_SUPPORT_RANDOM_CALLS_H_
#define LOSSD_TESTS_SUPPORT_RANDOM_CALLS_H_

#include <random>
#include <string>
#include <vector>

#include "tests/support/test_engine.h"

namespace lossd::server {

inline constexpr int64_t kMostElements = 300'000;

// Valid calls over awkward shapes, every type and special values. A seed gives the same call on
// every platform, so digests of the results can be pinned. A call borrows from its generator.
class RandomCalls {
 public:
  explicit RandomCalls(uint64_t seed);

  Call Make(const std::string& op);
  // Gives the call of a head some of the options that change its logits or its formula.
  void AddHeadOptions(Call& call);

  InlineTensor Floats(const Shape& shape, DType dtype, double lowest, double highest);

 private:
  Call CrossEntropy();
  Call KlDiv();
  Call Embedding();
  Call EmbeddingBag();
  Call EmbeddingBagCollection();
  Call LengthsToOffsets();
  Call Linear();
  Call NllLoss();
  Call BinaryCrossEntropy();
  Call MseLoss() { return ErrorLoss("mse_loss"); }
  Call L1Loss() { return ErrorLoss("l1_loss"); }
  Call HuberLoss();
  Call TripletMarginLoss();
  Call BatchHardTripletLoss();
  Call LinearCrossEntropy();
  Call LinearKlDiv();
  Call LinearLogProbs();
  Call LinearTopk();

  int64_t Below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }
  bool OneIn(int64_t count) { return Below(count) == 0; }
  template <class T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(std::ssize(choices))];
  }

  // One of the sizes at which kernels change course, and at most `most`.
  int64_t Size(int64_t most);
  InlineTensor AnyFloats(const Shape& shape, double lowest = -4, double highest = 4);
  InlineTensor Indices(const Shape& shape, const std::vector<int64_t>& values);
  std::vector<int64_t> ValuesBelow(int64_t bound, int64_t count);
  Call Lookup(const std::string& op, const Shape& input_shape, int64_t width);
  Call ErrorLoss(const std::string& op);
  // Up to three axes.
  Shape AnyShape(int64_t most);
  InlineTensor Labels(const Shape& rows, int64_t classes);
  Call Head(const std::string& op, Shape& rows, int64_t& classes);
  // Picks a reduction, and asks for gradients.
  Call Reduced(Call call, const std::vector<std::string>& differentiable, const Shape& losses);
  void AskForGradients(Call& call, const std::vector<std::string>& names,
                       const Shape& output_shape);

  std::mt19937_64 random_;
  bool with_special_values_;
  Arena arena_;
};

}  // namespace lossd::server

#endif  // LOSSD_TESTS_SUPPORT_RANDOM_CALLS_H_
