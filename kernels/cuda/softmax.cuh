// The steps of a softmax on a `Part` of a row, which is a Tile or a NarrowRow. Absent logits must
// be -inf, and no logit may be above `base`.

#ifndef LOSSD_KERNELS_CUDA_SOFTMAX_CUH_
#define LOSSD_KERNELS_CUDA_SOFTMAX_CUH_

#include <algorithm>

#include "kernels/cuda/tile.cuh"
#include "kernels/math/cross_entropy.h"

namespace lossd::kernels::cuda {

// Exp(x) for an x that is not above 0, as an exact product. It keeps a NaN without a test, and a
// sum can take it in one fma.
class ExpProduct {
 public:
  // The bias moves no rounding: x * log2(e) is never halfway between two integers in Exp's range,
  // since that constant has 24 significant bits.
  LOSSD_DEVICE explicit ExpProduct(float x)
      : x_(x), factors_(FactorExp(x, kRounder + kExponentBias)) {}

  LOSSD_DEVICE float Value() const {
    return Select(x_ < kExpLowest, 0.0F, factors_.fraction * PowerFromLowBits(factors_.shifted));
  }

  LOSSD_DEVICE float AddedTo(float sum) const {
    return FmaUnlessBelow(factors_.fraction, PowerFromLowBits(factors_.shifted), sum, x_,
                          kExpLowest);
  }

 private:
  float x_;
  ExpFactors<float> factors_;
};

// A target's position in a tile that starts at `first`; or -1, if it cannot be in it.
LOSSD_DEVICE int TargetFrom(int64_t target, int64_t first) {
  const uint64_t position = static_cast<uint64_t>(target) - first;
  return position < kTile ? static_cast<int>(position) : -1;
}

template <class Part>
LOSSD_DEVICE float LargestOf(const Part& part, const typename Part::Values& logits) {
  float chains[] = {logits[0], logits[1]};
  part.ForEach([&](int i) {
    if (i >= 2) chains[i % 2] = fmaxf(chains[i % 2], logits[i]);
  });
  return fmaxf(part.Largest(fmaxf(chains[0], chains[1])), -kInfinity);  // All may be NaN.
}

// The least position at which this thread holds `value`, which may be an absent one; or kTile.
template <class Part>
LOSSD_DEVICE int FirstPositionOf(const Part& part, const typename Part::Values& logits,
                                 float value) {
  int first = kTile;
  uint32_t later = 0;  // A bit for each equal element past the first quad, which alone may wrap.
  part.ForEach([&](int i) {
    if (logits[i] != value) return;
    if (i >= kQuad) later |= 1U << i;
    if (i < kQuad) first = std::min(first, part.Position(i));
  });
  return later == 0 ? first : std::min(first, part.Position(__ffs(static_cast<int>(later)) - 1));
}

template <class Part>
LOSSD_DEVICE float SumOfExps(const Part& part, const typename Part::Values& logits, float base) {
  return part.template Sums<1>([&](int i, Several<float, 1>& lane) {
    lane[0] = ExpProduct(logits[i] - base).AddedTo(lane[0]);
  })[0];
}

// Replaces logits with their exponentials.
template <class Part>
LOSSD_DEVICE void TakeExps(const Part& part, typename Part::Values& values, float base) {
  part.ForEach([&](int i) { values[i] = ExpProduct(values[i] - base).Value(); });
}

// Replaces exponentials with gradients, where the target alone has mass.
template <class Part>
LOSSD_DEVICE void TakeOneMassGradients(const Part& part, typename Part::Values& values, int target,
                                       float mass, float scale, float upstream) {
  if (!part.Holds(target))
    return part.ForEach([&](int i) { values[i] = MasslessGradient(values[i], scale); });
  // Adding -0 changes no product, so one fma gives either kind of gradient.
  const float pull = LogitGradient(-0.0F, mass, 1.0F, upstream);
  const int own = part.ElementAt(target);
  part.ForEach([&](int i) { values[i] = Fma(values[i], scale, i == own ? pull : -0.0F); });
}

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_SOFTMAX_CUH_
