// Cross entropy of one row, with logits x, their maximum m, and S = sum of Exp(x - m):
//
//   mass_c     = weight_c * ((1 - smoothing) * p_c + smoothing / C)
//   surprise_c = Log(S) - (x_c - m)
//   loss       = sum of mass_c * surprise_c
//              = (sum of masses) * Log(S) + sum of mass_c * (m - x_c)
//   dloss/dx_c = Exp(x_c - m) * (sum of masses) / S - mass_c
//
// Kernels use the second form of the loss, whose sums need only m, and so share a pass with S.
// An index target is a p that is 1 at one class. Without smoothing only that class has mass, and
// kernels take a short cut that sums nothing but S.
//
// Each block of kBlock classes takes these sums from its own maximum, so that it needs no other
// block. BlockFactor and BlockShortfall move them to m, and a pair tree adds the blocks. A logit's
// gradient is from its block's exponential, with the block's factor in the scale. With one block,
// neither function changes a bit.

#ifndef LOSSD_KERNELS_MATH_CROSS_ENTROPY_H_
#define LOSSD_KERNELS_MATH_CROSS_ENTROPY_H_

#include "kernels/math/exp_log.h"
#include "kernels/math/masses.h"
#include "kernels/primitives.h"

namespace lossd::kernels {

struct Smoothing {
  float kept;    // The share of a class's own probability.
  float spread;  // What every class gets.
};

template <class Args>
LOSSD_INLINE Smoothing SmoothingOf(const Args& args) {
  return {1.0F - args.smoothing, args.smoothing / static_cast<float>(args.classes)};
}

template <class Args>
LOSSD_INLINE bool HasOneMass(const Args& args) {
  return args.targets != nullptr && args.smoothing == 0.0F;
}

// Where a row's first class is; the others follow at stride `inner`.
template <class Args>
LOSSD_INLINE int64_t RowStart(const Args& args, int64_t row) {
  if (args.inner == 1) return row * args.classes;
  return row / args.inner * args.classes * args.inner + row % args.inner;
}

// Calls body(first class, count) for each block of a row.
template <class Body>
LOSSD_INLINE void ForEachBlock(int64_t classes, Body body) {
  for (int64_t first = 0; first < classes; first += kBlock)
    body(first, Least(kBlock, classes - first));
}

// What a block subtracts from its logits. One that is all -inf then adds nothing to any sum of
// exponentials, and not a NaN.
LOSSD_INLINE float BaseOf(float block_maximum) {
  return block_maximum == -kInfinity ? 0.0F : block_maximum;
}

// Turns a block's exponentials into the row's.
LOSSD_INLINE float BlockFactor(float block_maximum, float maximum) {
  const float below = block_maximum - maximum;
  return below == 0.0F ? 1.0F : Exp(below);  // The same bits, and short rows need not wait.
}

// Turns a block's sum of shortfalls from its own maximum into that from the row's.
LOSSD_INLINE float BlockShortfall(float shortfall, float mass, float block_maximum, float maximum) {
  // An infinite mass, times a gap of 0, would be NaN.
  return block_maximum == maximum ? shortfall : shortfall + Weigh(mass, maximum - block_maximum);
}

template <class V>
LOSSD_INLINE V ClassMass(V probability, V weight, Smoothing smoothing) {
  return weight * Fma(probability, V(smoothing.kept), V(smoothing.spread));
}

template <class V>
LOSSD_INLINE V Surprise(V logit, V maximum, V log_sum) {
  return log_sum - (logit - maximum);
}

template <class V>
LOSSD_INLINE V Shortfall(V mass, V logit, V maximum) {
  return Weigh(mass, maximum - logit);
}

template <class V>
LOSSD_INLINE V SpreadLoss(V total_mass, V log_sum, V total_shortfall) {
  return Weigh(total_mass, log_sum) + total_shortfall;
}

template <class V>
LOSSD_INLINE V SoftmaxScale(V upstream, V total_mass, V exp_sum) {
  return upstream * total_mass / exp_sum;
}

// The logit gradient of a class that has no mass, in the short cut.
template <class V>
LOSSD_INLINE V MasslessGradient(V exp, V softmax_scale) {
  return exp * softmax_scale;
}

template <class V>
LOSSD_INLINE V LogitGradient(V exp, V mass, V softmax_scale, V upstream) {
  return Fma(exp, softmax_scale, mass * (upstream * V(-1.0F)));
}

template <class V>
LOSSD_INLINE V ProbabilityGradient(V surprise, V weight, Smoothing smoothing, V upstream) {
  return Weigh(weight * (V(smoothing.kept) * upstream), surprise);
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_CROSS_ENTROPY_H_
