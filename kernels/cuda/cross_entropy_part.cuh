// What the threads that hold a `Part` of a row do for its cross entropy.

#ifndef LOSSD_KERNELS_CUDA_CROSS_ENTROPY_PART_CUH_
#define LOSSD_KERNELS_CUDA_CROSS_ENTROPY_PART_CUH_

#include "kernels/cuda/softmax.cuh"
#include "kernels/math/elements.h"

namespace lossd::kernels::cuda {

// Of the exponentials; and with spread mass, of the masses and of the shortfalls.
template <bool kOneMass>
using SoftmaxSums = Several<float, kOneMass ? 1 : 3>;

// What a row's loss and gradients follow from.
template <bool kOneMass>
struct RowTotals {
  LOSSD_DEVICE RowTotals(const CrossEntropy& args, int64_t target, float maximum,
                         const SoftmaxSums<kOneMass>& sums)
      : maximum(maximum), exp_sum(sums[0]) {
    if constexpr (kOneMass) {
      mass = target >= 0 ? LoadWeight(args.class_weights, target) : 0.0F;
    } else {
      mass = sums[1];
      shortfall = sums[2];
    }
  }

  LOSSD_DEVICE float Loss(float target_logit) const {
    const float log_sum = Log(exp_sum);
    return Canonical(kOneMass ? Weigh(mass, Surprise(target_logit, maximum, log_sum))
                              : SpreadLoss(mass, log_sum, shortfall));
  }

  float maximum;
  float exp_sum;
  float mass = 0.0F;
  float shortfall = 0.0F;
};

// What the gradients of a block of classes follow from.
struct BlockTerms {
  float base;
  float scale;
  float maximum;  // These two are the row's.
  float exp_sum;
};

// A row's target, or -1.
struct Label {
  LOSSD_DEVICE Label(const CrossEntropy& args, int64_t row, bool exists = true) : counts(exists) {
    if (!exists || args.targets == nullptr) return;
    const int64_t given = args.targets[row];
    counts = given != args.ignore_index;
    if (counts) target = given;
  }

  bool counts;
  int64_t target = -1;
};

LOSSD_INLINE bool HasGradient(const CrossEntropy& args) {
  return args.grad_logits.data != nullptr || args.grad_probabilities.data != nullptr;
}

// Where every class has mass, a block of threads reads the weights of a row of up to this many
// classes once, for all its rows.
inline constexpr int kMostStagedWeights = 8192;

// The floats of shared memory for that: whole tiles, so that absent elements can be read.
LOSSD_INLINE int StagedWeights(const CrossEntropy& args) {
  if (HasOneMass(args) || args.class_weights.data == nullptr || args.classes > kMostStagedWeights)
    return 0;
  return args.classes <= kTile ? kTile : (static_cast<int>(args.classes) + kTile - 1) & -kTile;
}

template <bool kOneMass>
LOSSD_DEVICE void StageWeights(const CrossEntropy& args, float* staged) {
  if (kOneMass || StagedWeights(args) == 0) return;
  Stage(args.class_weights, static_cast<int>(args.classes), staged);
  __syncthreads();
}

inline Grid WithStagedWeights(Grid grid, const CrossEntropy& args) {
  constexpr int kRowsForEachStaging = 16;  // So that the weights add little to the bytes read.
  if (StagedWeights(args) == 0) return grid;
  grid.blocks.x = Least(grid.blocks.x, CeilDiv(args.outer * args.inner, kRowsForEachStaging));
  grid.shared_bytes += StagedWeights(args) * sizeof(float);
  return grid;
}

// For rows of more than one tile.
cudaError_t LaunchOnLongRows(const CrossEntropy& args, const LaunchContext& context);

// `first` is a part's first class, and `target` a position in it, or -1.
template <class Part, bool kOneMass>
class CrossEntropyPart {
 public:
  using Values = typename Part::Values;

  LOSSD_DEVICE CrossEntropyPart(const CrossEntropy& args, const float* staged_weights)
      : args_(args), staged_weights_(staged_weights) {}

  LOSSD_DEVICE void Read(const Part& part, int64_t first, int target) {
    if constexpr (!kOneMass) ReadMasses(part, first, target);
    part.Load(args_.logits, values_, -kInfinity);
  }

  LOSSD_DEVICE float Maximum(const Part& part) const { return LargestOf(part, values_); }

  // Whether a logit before the target equals `value`. The search is skipped unless it `matters`.
  LOSSD_DEVICE bool HasBefore(const Part& part, int target, float value,
                              bool matters = true) const {
    float found = 0.0F;
    if (matters && FirstPositionOf(part, values_, value) < target) found = 1.0F;
    return part.Largest(found) != 0.0F;
  }

  // If it `keeps`, the part is ready for WriteGradients.
  LOSSD_DEVICE SoftmaxSums<kOneMass> Sum(const Part& part, float base, bool keeps) {
    if constexpr (kOneMass) {
      if (!keeps) return {SumOfExps(part, values_, base)};
      Prepare(part, base);
      return part.template Sums<1>([&](int i, Several<float, 1>& lane) { lane[0] += values_[i]; });
    } else {
      return part.template Sums<3>([&](int i, Several<float, 3>& lane) {
        lane[0] = ExpProduct(values_[i] - base).AddedTo(lane[0]);
        lane[1] += masses_[i];
        lane[2] += Shortfall(masses_[i], values_[i], base);
      });
    }
  }

  // Makes a part that was just read ready for WriteGradients.
  LOSSD_DEVICE void Prepare(const Part& part, float base) {
    if constexpr (kOneMass) TakeExps(part, values_, base);
  }

  // `mass` is the target's, if it alone has any. A row that does not count gets zeros.
  LOSSD_DEVICE void WriteGradients(const Part& part, int64_t first, int target, BlockTerms block,
                                   float mass, float upstream, bool counts = true) {
    const float scale = block.scale;
    Values& gradients = kOneMass ? values_ : masses_;
    if constexpr (kOneMass) {
      TakeOneMassGradients(part, values_, target, mass, scale, upstream);
    } else {
      part.ForEach([&](int i) {
        const float exp = ExpProduct(values_[i] - block.base).Value();
        masses_[i] = LogitGradient(exp, masses_[i], scale, upstream);
      });
    }
    if (!counts) part.ForEach([&](int i) { gradients[i] = 0.0F; });
    // A NaN among the exponentials reaches the scale through their sum, and so does an upstream or
    // a mass that is not finite.
    part.Store(args_.grad_logits, gradients, /*may_have_nan=*/!kOneMass || scale * 0.0F != 0.0F);
    if constexpr (!kOneMass) WriteProbabilityGradients(part, first, block, upstream);
  }

 private:
  // Calls body(i, the class's weight).
  template <class Body>
  LOSSD_DEVICE void ForEachWeight(const Part& part, int64_t first, Body body) const {
    if (args_.class_weights.data == nullptr) return part.ForEach([&](int i) { body(i, 1.0F); });
    if constexpr (Part::kOfLongRow) {
      if (args_.classes > kMostStagedWeights) {
        Values weights;
        part.MovedTo(first).Load(args_.class_weights, weights);
        return part.ForEach([&](int i) { body(i, weights[i]); });
      }
    }
    part.ForEachStaged(staged_weights_ + first, body);
  }

  LOSSD_DEVICE void ReadMasses(const Part& part, int64_t first, int target) {
    if (args_.targets == nullptr) {
      part.Load(args_.probabilities, masses_);
    } else {
      Unrolled<Part::kEach>([&](int i) { masses_[i] = 0.0F; });
      if (part.Holds(target)) {
        const int own = part.ElementAt(target);
        part.ForEach([&](int i) { masses_[i] = i == own ? 1.0F : 0.0F; });
      }
    }
    const Smoothing smoothing = SmoothingOf(args_);
    ForEachWeight(part, first, [&](int i, float weight) {
      masses_[i] = ClassMass(masses_[i], weight, smoothing);
    });
    part.FillAbsent(masses_, 0.0F);
  }

  LOSSD_DEVICE void WriteProbabilityGradients(const Part& part, int64_t first, BlockTerms block,
                                              float upstream) {
    if (args_.grad_probabilities.data == nullptr) return;
    const float log_sum = Log(block.exp_sum);
    const Smoothing smoothing = SmoothingOf(args_);
    part.ForEach([&](int i) { values_[i] = Surprise(values_[i], block.maximum, log_sum); });
    ForEachWeight(part, first, [&](int i, float weight) {
      values_[i] = ProbabilityGradient(values_[i], weight, smoothing, upstream);
    });
    part.Store(args_.grad_probabilities, values_);
  }

  const CrossEntropy& args_;
  const float* const staged_weights_;
  Values values_;  // Logits. With one mass, their exponentials replace them.
  Values masses_;
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_CROSS_ENTROPY_PART_CUH_
