// Cross entropy with a row in each lane, for few classes, and for classes that lie far apart, as an
// image's do. A block of rows is copied to scratch as [class][row], and its gradients replace it.

#include "kernels/cpu/cross_entropy_blocks.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tiles.h"
#include "kernels/cpu/transpose.h"
#include "kernels/math/cross_entropy.h"
#include "kernels/math/elements.h"
#include "kernels/math/exp_log.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

static_assert(kTile <= kBlock, "A row here has one block of classes, so nothing is rescaled.");

constexpr int kIgnored = -1;

// A row sum of at most one tile, in every lane. The accumulators that it lacks would be +0.
template <class Term>
LOSSD_INLINE Floats SumOverClasses(int64_t classes, Term term) {
  Floats sums[kSumLanes];
  sums[0] = 0.0F;
  int64_t used = Least(classes, kSumLanes);
  for (int64_t c = 0; c < used; ++c) sums[c] = Floats(0.0F) + term(c);
  for (int64_t c = used; c < classes; ++c) sums[c % kSumLanes] = sums[c % kSumLanes] + term(c);
  LOSSD_UNROLL
  for (int64_t half = kSumLanes / 2; half > 0; half /= 2) {
    for (int64_t i = half; i < used; ++i) sums[i - half] = sums[i - half] + sums[i];
    used = Least(used, half);
  }
  return sums[0];
}

class Block {
 public:
  // The rows must lie at equal strides.
  Block(const CrossEntropy& args, Range rows, float* scratch)
      : args_(args),
        first_row_(rows.begin),
        count_(rows.end - rows.begin),
        pitch_(RowsPerBlock(args)),
        logits_(scratch),
        probabilities_(scratch + args.classes * pitch_) {}

  // Returns the number of correct rows.
  int64_t Run() {
    Read();
    ForEachVector(count_, [&](int64_t i, auto vector) { RunLanes(i, vector); });
    CopyOut(logits_, args_.grad_logits);
    CopyOut(probabilities_, args_.grad_probabilities);
    return correct_;
  }

 private:
  Slice ClassOfRows(int64_t c) const {
    return {start_ + c * args_.inner, count_, args_.inner == 1 ? args_.classes : 1};
  }

  bool CanTranspose(DType type) const {
    return type == DType::kFloat32 && args_.inner == 1 &&
           Least(args_.classes, count_) >= kTransposeStep;
  }

  void CopyIn(FloatsIn in, float* block) const {
    if (CanTranspose(in.type)) {
      return Transpose(static_cast<const float*>(in.data) + start_, args_.classes, count_,
                       args_.classes, block, pitch_);
    }
    for (int64_t c = 0; c < args_.classes; ++c) Widen(in, ClassOfRows(c), block + c * pitch_);
  }

  void CopyOut(const float* block, FloatsOut out) const {
    if (out.data == nullptr) return;
    if (CanTranspose(out.type)) {
      return Transpose(block, pitch_, args_.classes, count_, static_cast<float*>(out.data) + start_,
                       args_.classes);
    }
    for (int64_t c = 0; c < args_.classes; ++c) Narrow(block + c * pitch_, out, ClassOfRows(c));
  }

  // Each loop is simple enough for the compiler to vectorise.
  void Read() {
    const CrossEntropy args = args_;
    const int64_t count = count_;
    CopyIn(args.logits, logits_);
    if (args.upstream.per_loss) {
      for (int64_t i = 0; i < count; ++i) upstreams_[i] = Load(args.upstream, first_row_ + i);
    } else {
      const float upstream = Load(args.upstream, 0);
      for (int64_t i = 0; i < count; ++i) upstreams_[i] = upstream;
    }
    if (args.targets == nullptr) {
      for (int64_t i = 0; i < count; ++i) targets_[i] = 0.0F;
      return CopyIn(args.probabilities, probabilities_);
    }
    const int64_t* const targets = args.targets + first_row_;
    for (int64_t i = 0; i < count; ++i) {
      const auto target =
          static_cast<int32_t>(targets[i] == args.ignore_index ? kIgnored : targets[i]);
      targets_[i] = static_cast<float>(target);
      target_weights_[i] = target == kIgnored ? 0.0F : 1.0F;
    }
    for (int64_t i = 0; args.class_weights.data != nullptr && i < count; ++i) {
      if (targets[i] != args.ignore_index)
        target_weights_[i] = Load(args.class_weights, targets[i]);
    }
  }

  template <class Vector>
  LOSSD_INLINE void RunLanes(int64_t i, Vector vector) {
    const int64_t classes = args_.classes;
    const int64_t pitch = pitch_;
    float* const logits = logits_ + i;
    const Floats target = vector.Pad(vector.Load(targets_ + i), float{kIgnored});
    const Floats upstream = vector.Load(upstreams_ + i);
    const Mask ignored = target == float{kIgnored};
    const auto logit = [&](int64_t c) LOSSD_LOOP_BODY { return vector.Load(logits + c * pitch); };
    const auto is_target = [&](int64_t c)
                               LOSSD_LOOP_BODY { return target == static_cast<float>(c); };
    const auto finish = [&](Floats value, float* to) LOSSD_LOOP_BODY {
      vector.Store(Select(ignored, 0.0F, Canonical(value)), to);
    };

    Floats maximum = -kInfinity;
    Floats best = 0.0F;
    Floats target_logit = 0.0F;
    for (int64_t c = 0; c < classes; ++c) {
      const Mask larger = logit(c) > maximum;
      maximum = Select(larger, logit(c), maximum);
      best = Select(larger, static_cast<float>(c), best);
      target_logit = Select(is_target(c), logit(c), target_logit);
    }
    const Floats exp_sum = SumOverClasses(
        classes, [&](int64_t c) LOSSD_LOOP_BODY { return exps_[c] = Exp(logit(c) - maximum); });
    const Floats log_sum = Log(exp_sum);
    correct_ += static_cast<int64_t>(
        hn::CountTrue(FloatTag(), Both(best == target, IsNumber(exp_sum)).raw));

    float* const losses = args_.losses + first_row_ + i;
    if (HasOneMass(args_)) {
      const Floats mass = vector.Load(target_weights_ + i);
      const Floats scale = SoftmaxScale(upstream, mass, exp_sum);
      for (int64_t c = 0; c < classes; ++c) {
        finish(Select(is_target(c), LogitGradient(exps_[c], mass, scale, upstream),
                      MasslessGradient(exps_[c], scale)),
               logits + c * pitch);
      }
      return finish(Weigh(mass, Surprise(target_logit, maximum, log_sum)), losses);
    }

    const Smoothing smoothing = SmoothingOf(args_);
    float* const probabilities = probabilities_ + i;
    const auto weight = [&](int64_t c) { return Floats(LoadWeight(args_.class_weights, c)); };
    const auto mass_of = [&](int64_t c) LOSSD_LOOP_BODY {
      return ClassMass(args_.targets != nullptr ? Select(is_target(c), 1.0F, 0.0F)
                                                : vector.Load(probabilities + c * pitch),
                       weight(c), smoothing);
    };
    const Floats total_mass = SumOverClasses(classes, mass_of);
    const Floats scale = SoftmaxScale(upstream, total_mass, exp_sum);
    const Floats shortfall = SumOverClasses(classes, [&](int64_t c) LOSSD_LOOP_BODY {
      const Floats mass = mass_of(c);
      const Floats x = logit(c);
      finish(LogitGradient(exps_[c], mass, scale, upstream), logits + c * pitch);
      if (args_.grad_probabilities.data != nullptr) {
        finish(ProbabilityGradient(Surprise(x, maximum, log_sum), weight(c), smoothing, upstream),
               probabilities + c * pitch);
      }
      return Shortfall(mass, x, maximum);
    });
    finish(SpreadLoss(total_mass, log_sum, shortfall), losses);
  }

  Floats exps_[kTile];
  float targets_[kMaxRowsPerBlock];  // Classes are few enough to be exact as floats.
  float target_weights_[kMaxRowsPerBlock];
  float upstreams_[kMaxRowsPerBlock];
  const CrossEntropy& args_;
  const int64_t first_row_;
  const int64_t start_ = RowStart(args_, first_row_);
  const int64_t count_;
  const int64_t pitch_;
  float* const logits_;
  float* const probabilities_;
  int64_t correct_ = 0;
};

}  // namespace

void RunCrossEntropyAcrossRows(const CrossEntropy& args, Range rows, float* scratch) {
  int64_t correct = 0;
  for (int64_t first = rows.begin; first < rows.end;) {
    int64_t end = Least(rows.end, first + RowsPerBlock(args));
    if (args.inner > 1) end = Least(end, (first / args.inner + 1) * args.inner);
    correct += Block(args, {first, end}, scratch).Run();
    first = end;
  }
  if (args.correct != nullptr) AddCount(args.correct, correct);
}

}  // namespace lossd::kernels::LOSSD_ISA
