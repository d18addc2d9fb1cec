// A row of a block of classes stays in registers, and is read once.

#include "kernels/cuda/row.cuh"
#include "kernels/cuda/softmax.cuh"
#include "kernels/math/exact_product.h"
#include "kernels/math/head_losses.h"

// For each head with DeferredSteps: its classes' steps, and then any bias. A block of threads reads
// them once for all its rows.
extern __shared__ __align__(16) float staged_steps[];

namespace lossd::kernels::cuda {
namespace {

using BlockRows = ShortRows<kBlock / kTile>;

// The floats of each array in `staged_steps`: whole tiles, so that absent elements can be read.
template <class Args>
LOSSD_INLINE int StagedWidth(const Args& args) {
  return (static_cast<int>(BlockWidth(args.loss, args.block)) + kTile - 1) & -kTile;
}

// Where a head's part of `staged_steps` starts.
template <class Args>
LOSSD_INLINE int StagedBefore(const Args& args, int head) {
  int arrays = 0;
  LOSSD_UNROLL
  for (int n = 0; n < HeadLoss::kMostHeads; ++n) {
    if (n < head && args.steps[n].rows != nullptr)
      arrays += args.steps[n].bias.data != nullptr ? 2 : 1;
  }
  return arrays * StagedWidth(args);
}

template <class Formula, class Args>
LOSSD_DEVICE void StageSteps(const Args& args) {
  if (StagedBefore(args, Formula::kHeads) == 0) return;
  const auto width = static_cast<int>(BlockWidth(args.loss, args.block));
  Unrolled<Formula::kHeads>([&](int n) {
    const DeferredSteps& steps = args.steps[n];
    if (steps.rows == nullptr) return;
    float* const staged = staged_steps + StagedBefore(args, n);
    Stage({steps.classes}, width, staged);
    if (steps.bias.data != nullptr) Stage(steps.bias, width, staged + StagedWidth(args));
  });
  __syncthreads();
}

template <class Formula>
class LogitRow : public Row<BlockRows, Formula::kInputs> {
 public:
  using Base = Row<BlockRows, Formula::kInputs>;

  template <class Args>
  LOSSD_DEVICE LogitRow(const RowOperands& operands, const Args& args, int64_t index)
      : Base(operands) {
    Unrolled<Formula::kHeads>([&](int n) {
      if (args.steps[n].rows == nullptr) return;
      const float step = args.steps[n].rows[index];
      const float* const steps = staged_steps + StagedBefore(args, n) + First();
      auto& logits = this->values_[n];
      tile().ForEachStaged(
          steps, [&](int i, float other) { logits[i] = FromZero(Scaled(logits[i], step, other)); });
      if (args.steps[n].bias.data == nullptr) return;
      tile().ForEachStaged(steps + StagedWidth(args),
                           [&](int i, float bias) { logits[i] += bias; });
    });
  }

  // A teacher's gradient is seldom wanted.
  template <class Gradients>
  LOSSD_DEVICE void Write(Gradients gradients) {
    if constexpr (Formula::kHeads > 1) {
      if (this->operands_.gradients[1].data != nullptr) return Base::Write(gradients);
    }
    Base::template Write<1>(gradients);
  }

  // This warp's share of the row.
  static LOSSD_DEVICE int First() { return WarpInBlock() * kTile; }
  LOSSD_DEVICE Tile<> tile() const { return this->TileFrom(First(), this->operands_.width); }
  LOSSD_DEVICE Tile<>::Values& logits(int head = 0) { return this->values_[head]; }
  LOSSD_DEVICE FloatsOut gradient() const { return this->operands_.gradients[0]; }
};

// HeadCrossEntropy where the target alone has mass. Only the warps that hold the target or the
// maximum look for them.
struct PlainCrossEntropy : HeadCrossEntropy<false> {
  template <class Row>
  static LOSSD_DEVICE Summary Summarize(const HeadLoss& loss, int64_t block, int64_t index,
                                        Row& row) {
    const Tile<> tile = row.tile();
    auto& logits = row.logits();
    const int target = TargetFrom(loss.targets[index], block * kBlock + Row::First());
    tile.FillAbsent(logits, -kInfinity);
    const float own_maximum = LargestOf(tile, logits);
    const float maximum = MaximumOfWarps(own_maximum);

    float picked[] = {-kInfinity, -kInfinity};  // Minus the first maximum's position; the target.
    if (own_maximum == maximum) {
      const int first = FirstPositionOf(tile, logits, maximum);
      if (first < tile.count()) picked[0] = 0.0F - SmallToFloat(Row::First() + first);
      picked[0] = tile.Largest(picked[0]);
    }
    if (tile.Holds(target)) {
      const int own = tile.ElementAt(target);
      tile.ForEach(
          [&](int i) { picked[1] = fmaxf(picked[1], Select(i == own, logits[i], -kInfinity)); });
      picked[1] = tile.Largest(picked[1]);
    }
    BlockRows::Combine(picked, Larger());
    Summary summary = {.maximum = maximum, .best = 0.0F - picked[0], .target_logit = picked[1]};
    float exp_sum[] = {SumOfExps(tile, logits, BaseOf(maximum))};
    BlockRows::Combine(exp_sum, Plus());
    summary.exp_sum = Canonical(exp_sum[0]);
    return summary;
  }

  template <class Row>
  static LOSSD_DEVICE void Gradient(const HeadLoss& loss, int64_t block, int64_t index,
                                    Normalizer normalizer, RowValues arriving, Row& row) {
    const float upstream = arriving[0];
    const Tile<> tile = row.tile();
    auto& values = row.logits();
    const int target = TargetFrom(loss.targets[index], block * kBlock + Row::First());
    tile.FillAbsent(values, -kInfinity);
    const float maximum = MaximumOfWarps(LargestOf(tile, values));
    const float scale = ScaleOfBlock(loss, maximum, normalizer, upstream);
    TakeExps(tile, values, BaseOf(maximum));
    TakeOneMassGradients(tile, values, target, normalizer.mass, scale, upstream);
    tile.Store(row.gradient(), values);
  }

  static LOSSD_DEVICE float MaximumOfWarps(float own) {
    float maximum[] = {own};
    BlockRows::Combine(maximum, Larger());
    return CanonicalMaximum(maximum[0]);
  }
};

// HeadKlDiv, whose summary takes each exponential once, in its short form. The temperature is
// positive and finite, so no distance is above 0.
struct Divergence : HeadKlDiv {
  template <class Row>
  static LOSSD_DEVICE Summary Summarize(const HeadLoss& loss, int64_t /*block*/, int64_t /*index*/,
                                        Row& row) {
    const Tile<> tile = row.tile();
    Pair maxima;
    Unrolled<kHeads>([&](int n) {
      tile.FillAbsent(row.logits(n), -kInfinity);
      maxima[n] = LargestOf(tile, row.logits(n));
    });
    BlockRows::Combine(maxima.values, Larger());
    const Pair bases = {BaseOf(maxima[0]), BaseOf(maxima[1])};
    auto sums = tile.Sums<3>([&](int i, Several<float, 3>& lane) {
      const Pair below =
          Below(Pair{row.logits(0)[i], row.logits(1)[i]}, bases, loss.inverse_temperature);
      const float teacher = ExpProduct(below[1]).Value();
      lane[0] = ExpProduct(below[0]).AddedTo(lane[0]);
      lane[1] += teacher;
      lane[2] += KlDivLogTarget::WithProbability(below[0], below[1], teacher, 0.0F).loss;
    });
    BlockRows::Combine(sums.values, Plus());
    return {{CanonicalMaximum(maxima[0]), CanonicalMaximum(maxima[1])},
            {Canonical(sums[0]), Canonical(sums[1])},
            Canonical(sums[2])};
  }
};

// Rows that share a block of threads are whole warps, and meet at no barrier.
template <class Args, class Formula>
__global__ void __launch_bounds__(BlockRows::kMostThreads, 1)
    RunBlockRows(const __grid_constant__ Args args) {
  StageSteps<Formula>(args);
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; index < args.loss.rows;
       index += step) {
    RunRow<Formula, LogitRow<Formula>>(args, index, threadIdx.x == 0, args, index);
  }
}

// A warp's threads all do the same for a row, so that they can hold its pair trees in registers.
template <class Formula>
__global__ void __launch_bounds__(kBlockThreads)
    MergeRows(const __grid_constant__ MergeBlocks args) {
  WarpLoop(args.loss.rows, [&](int64_t index) {
    const bool is_correct = MergeRow<Formula, WarpPairTree>(args, index, Lane() == 0);
    if (is_correct && args.correct != nullptr) Increment(args.correct);
  });
}

template <class Args>
cudaError_t LaunchOnBlock(const Args& args, const LaunchContext& context) {
  void (*kernel)(Args) = nullptr;
  WithFormula(args, [&]<class Formula>(Formula /*formula*/) {
    if constexpr (std::is_same_v<Formula, HeadKlDiv>) {
      kernel = RunBlockRows<Args, Divergence>;
    } else if constexpr (std::is_same_v<Formula, HeadCrossEntropy<false>>) {
      kernel = HasOneMass(args.loss) ? RunBlockRows<Args, PlainCrossEntropy>
                                     : RunBlockRows<Args, Formula>;
    } else {
      kernel = RunBlockRows<Args, Formula>;
    }
  });
  const dim3 threads = BlockRows::Layout(BlockWidth(args.loss, args.block)).threads;
  Grid grid = {BlocksFor(args.loss.rows, threads.y, context), threads,
               StagedBefore(args, HeadLoss::kMostHeads) * sizeof(float)};
  constexpr int kRowsForEachStaging = 8;  // So that the steps add little to the bytes read.
  if (grid.shared_bytes > 0)
    grid.blocks.x = Least(grid.blocks.x, CeilDiv(args.loss.rows, kRowsForEachStaging));
  return Start(kernel, grid, context, args);
}

}  // namespace

cudaError_t Launch(const SummarizeBlock& args, const LaunchContext& context) {
  return LaunchOnBlock(args, context);
}

cudaError_t Launch(const BlockGradient& args, const LaunchContext& context) {
  return LaunchOnBlock(args, context);
}

cudaError_t Launch(const MergeBlocks& args, const LaunchContext& context) {
  void (*kernel)(MergeBlocks) = nullptr;
  WithFormula(args.loss, [&](auto formula) { kernel = MergeRows<decltype(formula)>; });
  return Start(kernel, WarpForEach(args.loss.rows, context), context, args);
}

}  // namespace lossd::kernels::cuda
