// What a head does to its logits before their softmax.

#ifndef LOSSD_KERNELS_MATH_LOGITS_H_
#define LOSSD_KERNELS_MATH_LOGITS_H_

#include "kernels/head_primitives.h"
#include "kernels/math/exp_log.h"
#include "kernels/math/rounding.h"

namespace lossd::kernels {

template <class V>
LOSSD_INLINE V Shaped(V logit, LogitShape shape) {
  const V scaled = logit * V(shape.scale);
  if (shape.cap == 0.0F) return scaled;
  return V(shape.cap) * Tanh(scaled * V(1.0F / shape.cap));
}

// Of Shaped, from its result. The division makes it exactly 0 at the cap.
template <class V>
LOSSD_INLINE V SlopeOfShape(V shaped, LogitShape shape) {
  if (shape.cap == 0.0F) return V(shape.scale);
  const V tanh = shaped / V(shape.cap);
  return Fma(V(0.0F) - tanh, tanh, V(1.0F)) * V(shape.scale);
}

LOSSD_INLINE void BendTarget(const BendTargets& args, int64_t row) {
  const int64_t column = args.targets[row] - args.first_class;
  if (column < 0 || column >= args.classes) return;
  float& logit = args.logits[row * args.classes + column];
  if (args.is_gradient) {
    logit = Canonical(logit * args.slopes[row]);
    return;
  }
  float cosine = 0.0F;
  float squared_gap = 0.0F;
  for (int64_t i = 0; i < args.width; ++i) {
    const float x = args.input[row * args.width + i];
    const float w = args.weight[column * args.width + i];
    cosine = Fma(x, w, cosine);
    squared_gap = Fma(x - w, x - w, squared_gap);
  }
  const Margin& margin = args.margin;
  float bent = cosine - margin.m_sin_m;
  float slope = 1.0F;
  if (cosine >= -margin.cos_m) {
    // Near 1, the rounding of the cosine would be all that is left of the sine.
    const float below_one = cosine > 0.5F ? 0.5F * squared_gap : 1.0F - cosine;
    const float sine = Sqrt(below_one * (1.0F + cosine));
    bent = Fma(cosine, margin.cos_m, 0.0F - sine * margin.sin_m);
    // Where two rows agree but for rounding, their angle has no direction in which it grows.
    constexpr float kLeastSine = 0x1p-18F;
    slope = sine > kLeastSine ? Fma(cosine / sine, margin.sin_m, margin.cos_m) : margin.cos_m;
  }
  logit = Canonical(bent - margin.offset);
  args.slopes[row] = Canonical(slope);
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_LOGITS_H_
