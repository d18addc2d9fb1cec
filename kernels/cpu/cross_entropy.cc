// Two passes over each block of a row, for its maximum and its exponentials, and then one over the
// row for its gradient. Only the second has much arithmetic, so it also fetches the memory of the
// other two.

#include "kernels/math/cross_entropy.h"

#include "kernels/cpu/cross_entropy_blocks.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row_sum.h"
#include "kernels/math/elements.h"
#include "kernels/math/exp_log.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

class Row {
 public:
  Row(const CrossEntropy& args, int64_t row, float* scratch)
      : args_(args),
        start_(RowStart(args, row)),
        target_(args.targets != nullptr ? args.targets[row] : -1),
        upstream_(Load(args.upstream, row)),
        exps_(scratch),
        blocks_(reinterpret_cast<ClassBlock*>(scratch + args.classes)) {}

  bool IsIgnored() const { return args_.targets != nullptr && target_ == args_.ignore_index; }

  void ClearGradient() const {
    if (args_.grad_logits.data == nullptr) return;
    ForEachTile(args_.classes, [&](int64_t first, int64_t count) {
      WriteTile(args_.grad_logits, Classes(first, count), [](int64_t, auto) { return 0.0F; });
    });
  }

  // Writes the gradients, and returns the loss.
  float Run() {
    ForEachBlock(args_.classes, [&](int64_t first, int64_t count) {
      ClassBlock& block = BlockOf(first);
      block.maximum = Maximum(first, count);
      block.exp_sum = Exponentiate(first, count, BaseOf(block.maximum));
      if (block.maximum > maximum_) maximum_ = block.maximum;
    });
    exp_sum_ = SumOverBlocks(
        [&](int64_t first, int64_t /*count*/) { return BlockOf(first).exp_sum * FactorOf(first); });
    // Now, since the gradient may replace the logits.
    is_correct_ = args_.correct != nullptr && TargetIsFirstMaximum();
    return HasOneMass(args_) ? FinishOneMass() : FinishSpreadMass();
  }

  // After Run.
  bool is_correct() const { return is_correct_; }

 private:
  ClassBlock& BlockOf(int64_t c) const { return blocks_[static_cast<size_t>(c) / kBlock]; }
  float FactorOf(int64_t c) const { return BlockFactor(BlockOf(c).maximum, maximum_); }

  // Combines block_sum(first, count) over the blocks.
  template <class Sum>
  LOSSD_INLINE float SumOverBlocks(Sum block_sum) const {
    PairTree tree;
    ForEachBlock(args_.classes,
                 [&](int64_t first, int64_t count) { tree.Add(block_sum(first, count)); });
    return tree.Total();
  }

  // Combines tile_sum(first, count) over the tiles of the block at `start`.
  template <class Sum>
  static LOSSD_INLINE float SumOverTiles(int64_t start, int64_t width, Sum tile_sum) {
    return RowSum(width, [&](int64_t i, int64_t count) { return tile_sum(start + i, count); });
  }

  bool TargetIsFirstMaximum() {
    if (!IsNumber(exp_sum_) || Load(args_.logits, TargetElement()) != maximum_) return false;
    bool tied = false;
    ForEachTile(target_, [&](int64_t first, int64_t count) {
      const float* const logits = Logits(first, count);
      ForEachVector(count, [&](int64_t i, auto vector) {
        tied |= Any(vector.Pad(vector.Load(logits + i), -kInfinity) == maximum_);
      });
    });
    return !tied;
  }

  Slice Classes(int64_t first, int64_t count) const {
    return {start_ + first * args_.inner, count, args_.inner};
  }

  int64_t TargetElement() const { return start_ + target_ * args_.inner; }

  const float* Logits(int64_t first, int64_t count) {
    return logit_reader_.Read(args_.logits, Classes(first, count));
  }

  // Instruction sets disagree on the maximum of NaNs and of zeros. Neither matters: a NaN makes
  // the whole row NaN, and no result depends on the sign of a zero maximum.
  float Maximum(int64_t start, int64_t width) {
    auto even = Floats(-kInfinity).raw;
    auto odd = even;  // A second chain hides the latency.
    ForEachTile(width, [&](int64_t first, int64_t count) {
      const float* const logits = Logits(start + first, count);
      ForEachVector(count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
        const auto next = hn::Max(even, vector.Pad(vector.Load(logits + i), -kInfinity).raw);
        even = odd;
        odd = next;
      });
    });
    return LargestLane(hn::Max(even, odd));
  }

  // Inlined, its loop loses the registers of its constants, and a tenth of its speed.
  HWY_NOINLINE float Exponentiate(int64_t start, int64_t width, float base) {
    const int64_t ahead = Least(args_.classes, kBlock);  // The next block, or the next row.
    const int64_t logit_size = ElementSize(args_.logits.type);
    const bool has_gradient = args_.grad_logits.data != nullptr;
    const int64_t gradient_size = has_gradient ? ElementSize(args_.grad_logits.type) : 0;
    return SumOverTiles(start, width, [&](int64_t first, int64_t count) {
      const Floats bases = base;
      const float* const logits = Logits(first, count);
      float* const exps = exps_ + first;
      const char* const next = AddressOf(args_.logits, start_ + ahead + first);
      const char* const gradient =
          has_gradient ? AddressOf(args_.grad_logits, start_ + first) : next;
      return TileSum(count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
        PrefetchToL2(next + i * logit_size);
        PrefetchToL2(gradient + i * gradient_size);
        const Floats exp = Exp(vector.Load(logits + i) - bases);
        vector.Store(exp, exps + i);
        return exp;
      });
    });
  }

  float FinishOneMass() const {
    const float mass = LoadWeight(args_.class_weights, target_);
    const float target_logit = Load(args_.logits, TargetElement());
    if (args_.grad_logits.data != nullptr) {
      const float scale = SoftmaxScale(upstream_, mass, exp_sum_);
      ForEachTile(args_.classes, [&](int64_t first, int64_t count) {
        const float* const exps = exps_ + first;
        const Floats block_scale = FactorOf(first) * scale;
        WriteTile(args_.grad_logits, Classes(first, count), [&](int64_t i, auto vector) {
          return MasslessGradient(vector.Load(exps + i), block_scale);
        });
      });
      Store(args_.grad_logits, TargetElement(),
            LogitGradient(exps_[target_], mass, FactorOf(target_) * scale, upstream_));
    }
    return Weigh(mass, Surprise(target_logit, maximum_, Log(exp_sum_)));
  }

  // Sums term(i, vector, mass, weight) over a tile of classes.
  template <class Term>
  LOSSD_INLINE float SumOverMasses(int64_t first, int64_t count, Term term) const {
    TileReader readers[2];
    const Smoothing smoothing = SmoothingOf(args_);
    const float* const probabilities =
        args_.targets == nullptr ? readers[0].Read(args_.probabilities, Classes(first, count))
                                 : nullptr;
    const float* const weights = args_.class_weights.data != nullptr
                                     ? readers[1].Read(args_.class_weights, {first, count})
                                     : nullptr;
    const Bits hot = static_cast<uint32_t>(target_ < first ? kTile : Least(target_ - first, kTile));
    return TileSum(count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
      const Floats probability =
          probabilities != nullptr
              ? vector.Load(probabilities + i)
              : Select(SameBits(Counting(static_cast<uint32_t>(i)), hot), 1.0F, 0.0F);
      const Floats weight = weights != nullptr ? vector.Load(weights + i) : Floats(1.0F);
      return term(i, vector, ClassMass(probability, weight, smoothing), weight);
    });
  }

  float TotalMass() const {
    return SumOverBlocks([&](int64_t start, int64_t width) {
      return BlockOf(start).mass = SumOverTiles(start, width, [&](int64_t first, int64_t count) {
               return SumOverMasses(first, count,
                                    [](int64_t, auto, Floats mass, Floats) { return mass; });
             });
    });
  }

  float FinishSpreadMass() {
    const float log_sum = Log(exp_sum_);
    const float total_mass = TotalMass();
    const float scale = SoftmaxScale(upstream_, total_mass, exp_sum_);
    const float shortfall = SumOverBlocks([&](int64_t start, int64_t width) {
      const ClassBlock& block = BlockOf(start);
      return BlockShortfall(FinishSpreadBlock(start, width, FactorOf(start) * scale, log_sum),
                            block.mass, block.maximum, maximum_);
    });
    return SpreadLoss(total_mass, log_sum, shortfall);
  }

  // Writes the block's gradients, and returns its own sum of shortfalls.
  float FinishSpreadBlock(int64_t start, int64_t width, float block_scale, float log_sum) {
    const Smoothing smoothing = SmoothingOf(args_);
    const Floats maximum = maximum_;
    const Floats base = BaseOf(BlockOf(start).maximum);
    const Floats upstream = upstream_;
    const Floats scale = block_scale;
    return SumOverTiles(start, width, [&](int64_t first, int64_t count) {
      const float* const logits = Logits(first, count);
      const float* const exps = exps_ + first;
      TileWriter logit_writer(args_.grad_logits, Classes(first, count));
      TileWriter probability_writer(args_.grad_probabilities, Classes(first, count));
      float* const grad_logits = logit_writer.data();
      float* const grad_probabilities = probability_writer.data();
      return SumOverMasses(
          first, count, [&](int64_t i, auto vector, Floats mass, Floats weight) LOSSD_LOOP_BODY {
            const Floats logit = vector.Load(logits + i);
            if (grad_logits != nullptr) {
              const Floats gradient = LogitGradient(vector.Load(exps + i), mass, scale, upstream);
              vector.Store(Canonical(gradient), grad_logits + i);
            }
            if (grad_probabilities != nullptr) {
              const Floats surprise = Surprise(logit, maximum, Floats(log_sum));
              const Floats gradient = ProbabilityGradient(surprise, weight, smoothing, upstream);
              vector.Store(Canonical(gradient), grad_probabilities + i);
            }
            return Shortfall(mass, logit, base);
          });
    });
  }

  TileReader logit_reader_;
  const CrossEntropy& args_;
  const int64_t start_;
  const int64_t target_;
  const float upstream_;
  float* const exps_;
  ClassBlock* const blocks_;
  float maximum_ = -kInfinity;
  float exp_sum_ = 0.0F;
  bool is_correct_ = false;
};

}  // namespace

void RunCrossEntropy(const CrossEntropy& args, Range rows, float* scratch) {
  if (RowsPerBlock(args) > 0) return RunCrossEntropyAcrossRows(args, rows, scratch);
  int64_t correct = 0;
  for (int64_t index = rows.begin; index < rows.end; ++index) {
    Row row(args, index, scratch);
    if (row.IsIgnored()) {
      row.ClearGradient();
      args.losses[index] = 0.0F;
      continue;
    }
    args.losses[index] = Canonical(row.Run());
    if (row.is_correct()) ++correct;
  }
  if (args.correct != nullptr) AddCount(args.correct, correct);
}

}  // namespace lossd::kernels::LOSSD_ISA
