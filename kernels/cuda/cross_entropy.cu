// Three passes over a row: its blocks' maxima, their sums, and its gradients. A row of up to 8,192
// classes stays in registers between them, and is read once. A longer one is read in each pass.

#include "kernels/cuda/row_shapes.cuh"
#include "kernels/math/cross_entropy.h"
#include "kernels/math/elements.h"
#include "kernels/math/exp_log.h"
#include "kernels/math/row.h"

// Class weights, which a block reads once for all its rows, where every class has mass.
extern __shared__ float staged_weights[];

namespace lossd::kernels::cuda {
namespace {

constexpr int kBlockTiles = kBlock / kTile;

// Long rows, cut so that each warp has whole blocks of classes and needs no barrier for them.
template <int kWarps>
struct BlockRuns : LongRows<kWarps> {
  static RowLayout Layout(int64_t width) {
    const int64_t each = kBlock * PartsPerWarp(CeilDiv(width, kBlock), kWarps);
    return {static_cast<unsigned>(CeilDiv(width, each) * kWarp), each};
  }
};

// Each lane holds the maximum of one of its warp's blocks.
struct WideRows : BlockRuns<16> {
  static constexpr int64_t kMostWidth = int64_t{kMostThreads} * kBlock;
};

// Too many blocks for that, so each pass finds a block's maximum again. Fewer warps leave the
// registers for it.
struct HugeRows : BlockRuns<8> {};

template <class Shape, bool kOneMass>
class Row {
 public:
  // A row that is ignored, or past the last, reads nothing; but its threads still take part in the
  // shuffles and barriers of their neighbours.
  LOSSD_DEVICE Row(const CrossEntropy& args, int64_t row, int64_t width_per_warp)
      : args_(args),
        row_(row),
        exists_(row < args.outer * args.inner),
        start_(RowStart(args, row)),
        target_(exists_ && args.targets != nullptr ? args.targets[row] : -1),
        counts_(exists_ && (args.targets == nullptr || target_ != args.ignore_index)),
        width_per_warp_(width_per_warp) {}

  LOSSD_DEVICE void Run() {
    FindMaximum();
    Sum();
    if (counts_) {
      WriteLoss();
      WriteGradients();
    } else if (exists_) {
      Clear();
    }
  }

 private:
  using Tile = cuda::Tile<Shape::kThreads>;

  // Of the exponentials; and with spread mass, of the masses and of the shortfalls.
  static constexpr int kSums = kOneMass ? 1 : 3;
  using Sums = Several<float, kSums>;

  // The most blocks of a row that stays in registers.
  static constexpr int kKeptBlocks = std::is_same_v<Shape, ShortRows> ? 2 : 1;
  static_assert(ShortRows::kMostWidth <= 2 * kBlock);

  template <class Body>
  static LOSSD_DEVICE void ForEachSum(Body body) {
    LOSSD_UNROLL
    for (int n = 0; n < kSums; ++n) body(n);
  }

  LOSSD_DEVICE Tile TileFrom(int64_t first, int64_t classes) const {
    return {start_ + first * args_.inner, classes - first, args_.inner};
  }

  // Calls body(tile, first class) for this thread's tiles of a row of `classes`.
  template <class Body>
  LOSSD_DEVICE void ForEachTile(int64_t classes, Body body) const {
    Shape::ForEachTile(classes, width_per_warp_,
                       [&](int64_t first) { body(TileFrom(first, classes), first); });
  }

  LOSSD_DEVICE int64_t ClassesRead() const { return counts_ ? args_.classes : 0; }

  // The target's position in a tile, or just outside the tile on the target's side.
  LOSSD_DEVICE int TargetFrom(int64_t first) const {
    return target_ < first ? -1 : static_cast<int>(Least(target_ - first, kTile));
  }

  LOSSD_DEVICE void LoadLogits(const Tile& tile) { tile.Load(args_.logits, values_, -kInfinity); }

  LOSSD_DEVICE void LoadWeights(const Tile& tile, int64_t first, TileValues& weights) const {
    if (args_.class_weights.data == nullptr) {
      tile.Assign(weights, [](int, int) { return 1.0F; });
    } else if constexpr (Shape::kKeepsRow) {
      tile.Assign(weights, [&](int q, int c) {
        return tile[q].Has(c) ? staged_weights[static_cast<int>(first) + tile[q].Position(c)]
                              : 0.0F;
      });
    } else {
      tile.MovedTo(first).Load(args_.class_weights, weights);
    }
  }

  LOSSD_DEVICE void LoadMasses(const Tile& tile, int64_t first) {
    if (args_.targets == nullptr) {
      tile.Load(args_.probabilities, masses_);
    } else {
      const int target = TargetFrom(first);
      tile.Assign(masses_,
                  [&](int q, int c) { return tile[q].Position(c) == target ? 1.0F : 0.0F; });
    }
    TileValues weights;
    LoadWeights(tile, first, weights);
    const Smoothing smoothing = SmoothingOf(args_);
    tile.ForEach([&](int q, int c) {
      masses_[q][c] = tile[q].Has(c) ? ClassMass(masses_[q][c], weights[q][c], smoothing) : 0.0F;
    });
  }

  // Absent logits are -inf, so they add +0 to the sum of these.
  LOSSD_DEVICE float ExpOf(int q, int c, float base) const { return Exp(values_[q][c] - base); }

  // Which of a kept row's blocks this thread has.
  static LOSSD_DEVICE int OwnBlock() { return kKeptBlocks == 1 ? 0 : WarpInBlock() / kBlockTiles; }

  // Which of this warp's blocks of a wide row has the tile.
  LOSSD_DEVICE int BlockInRun(int64_t first) const {
    return static_cast<int>(first & (width_per_warp_ - 1)) / kBlock;
  }

  LOSSD_DEVICE bool EndsBlock(int64_t first) const {
    return (first + kTile) % kBlock == 0 || first + kTile >= args_.classes;
  }

  LOSSD_DEVICE void EnterTile(int64_t first) {
    if (!std::is_same_v<Shape, HugeRows> || first % kBlock != 0) return;
    float own = -kInfinity;
    for (int64_t from = first; from < Least(args_.classes, first + kBlock); from += kTile) {
      const Tile tile = TileFrom(from, args_.classes);
      LoadLogits(tile);
      tile.ForEach([&](int q, int c) { own = fmaxf(own, values_[q][c]); });
    }
    held_[0] = CombineThreads<kWarp>(own, Larger());
  }

  // Of the block that has the tile, after EnterTile.
  LOSSD_DEVICE float BlockMaximum(int64_t first) const {
    if (std::is_same_v<Shape, WideRows>)
      return __shfl_sync(kWholeWarp, held_[0], BlockInRun(first));
    return OwnBlock() == 0 ? held_[0] : held_[kKeptBlocks - 1];
  }

  LOSSD_DEVICE void FindMaximum() {
    float own = -kInfinity;  // In the current block.
    float of_warp = -kInfinity;
    float before_target = -kInfinity;
    ForEachTile(ClassesRead(), [&](const Tile& tile, int64_t first) {
      LoadLogits(tile);
      const int target = TargetFrom(first);
      tile.ForEach([&](int q, int c) {
        const float logit = values_[q][c];
        const int position = tile[q].Position(c);
        own = fmaxf(own, logit);
        before_target = fmaxf(before_target, position < target ? logit : -kInfinity);
        target_logit_ = position == target ? logit : target_logit_;
        has_target_ |= position == target;
      });
      if (!Shape::kKeepsRow && !EndsBlock(first)) return;
      own = CombineThreads<Shape::kThreads>(own, Larger());
      if (std::is_same_v<Shape, WideRows> && Lane() == BlockInRun(first)) held_[0] = own;
      of_warp = fmaxf(of_warp, own);
      own = -kInfinity;
    });
    float maxima[kKeptBlocks + 1];
    LOSSD_UNROLL
    for (int b = 0; b < kKeptBlocks; ++b) maxima[b] = b == OwnBlock() ? of_warp : -kInfinity;
    maxima[kKeptBlocks] = CombineThreads<Shape::kThreads>(before_target, Larger());
    Shape::Combine(maxima, Larger());
    maximum_ = fmaxf(maxima[0], maxima[kKeptBlocks - 1]);
    is_first_maximum_ = target_logit_ == maximum_ && maxima[kKeptBlocks] < maximum_;
    if constexpr (Shape::kKeepsRow) {
      LOSSD_UNROLL
      for (int b = 0; b < kKeptBlocks; ++b) held_[b] = maxima[b];
    }
  }

  LOSSD_DEVICE Sums SumTile(const Tile& tile, int64_t first) {
    EnterTile(first);
    if constexpr (!kOneMass) LoadMasses(tile, first);
    if constexpr (!Shape::kKeepsRow) LoadLogits(tile);
    const float base = BaseOf(BlockMaximum(first));
    if constexpr (kOneMass) {
      return {tile.Sum([&](int q, int c) { return values_[q][c] = ExpOf(q, c, base); })};
    } else {
      return {tile.Sum([&](int q, int c) { return ExpOf(q, c, base); }),
              tile.Sum([&](int q, int c) { return masses_[q][c]; }), tile.Sum([&](int q, int c) {
                return Shortfall(masses_[q][c], values_[q][c], base);
              })};
    }
  }

  // Turns a block's sums into its share of the row's.
  LOSSD_DEVICE void Rescale(Sums& sums, float block_maximum) const {
    sums[0] *= BlockFactor(block_maximum, maximum_);
    if constexpr (!kOneMass) sums[2] = BlockShortfall(sums[2], sums[1], block_maximum, maximum_);
  }

  // A warp adds +0 to the sums of the block that is not its own.
  LOSSD_DEVICE Sums SumKeptRow() {
    Sums own;
    ForEachTile(ClassesRead(),
                [&](const Tile& tile, int64_t first) { own = SumTile(tile, first); });
    Sums total = {};
    LOSSD_UNROLL
    for (int b = 0; b < kKeptBlocks; ++b) {
      if (args_.classes <= b * kBlock) break;
      Sums block = b == OwnBlock() ? own : Sums{};
      Shape::Combine(block.values, Plus());
      Rescale(block, held_[b]);
      ForEachSum([&](int n) { total[n] += block[n]; });
    }
    return total;
  }

  LOSSD_DEVICE Sums SumLongRow() {
    WarpPairTree trees[kSums];
    float part = 0.0F;  // Lane n * kBlockTiles + t holds sum n of the block's tile t.
    ForEachTile(ClassesRead(), [&](const Tile& tile, int64_t first) {
      const Sums own = SumTile(tile, first);
      const int t = static_cast<int>(first & (kBlock - 1)) / kTile;
      ForEachSum([&](int n) { part = Lane() == n * kBlockTiles + t ? own[n] : part; });
      if (!EndsBlock(first)) return;
      part = CombineThreads<kBlockTiles>(part, Plus());
      Sums block;
      ForEachSum([&](int n) { block[n] = __shfl_sync(kWholeWarp, part, n * kBlockTiles); });
      Rescale(block, BlockMaximum(first));
      ForEachSum([&](int n) { trees[n].Add(block[n]); });
      part = 0.0F;
    });
    Sums total;
    ForEachSum([&](int n) { total[n] = trees[n].Total(); });
    Shape::Combine(total.values, Plus());
    return total;
  }

  LOSSD_DEVICE void Sum() {
    Sums sums;
    if constexpr (Shape::kKeepsRow) {
      sums = SumKeptRow();
    } else {
      sums = SumLongRow();
    }
    exp_sum_ = sums[0];
    if constexpr (kOneMass) {
      total_mass_ = counts_ ? LoadWeight(args_.class_weights, target_) : 0.0F;
    } else {
      total_mass_ = sums[1];
      shortfall_ = sums[2];
    }
  }

  // By the thread that holds the target's logit, if there is a target.
  LOSSD_DEVICE void WriteLoss() const {
    if (args_.targets != nullptr ? !has_target_ : threadIdx.x != 0) return;
    const float log_sum = Log(exp_sum_);
    args_.losses[row_] =
        Canonical(kOneMass ? Weigh(total_mass_, Surprise(target_logit_, maximum_, log_sum))
                           : SpreadLoss(total_mass_, log_sum, shortfall_));
    if (args_.correct != nullptr && has_target_ && is_first_maximum_ && IsNumber(exp_sum_)) {
      Increment(args_.correct);
    }
  }

  LOSSD_DEVICE void WriteGradients() {
    if (args_.grad_logits.data == nullptr && args_.grad_probabilities.data == nullptr) return;
    const float upstream = Load(args_.upstream, row_);
    const float row_scale = SoftmaxScale(upstream, total_mass_, exp_sum_);
    ForEachTile(args_.classes, [&](const Tile& tile, int64_t first) {
      EnterTile(first);
      if constexpr (kOneMass) {
        WriteOneMassGradient(tile, first, row_scale, upstream);
      } else {
        WriteSpreadGradients(tile, first, row_scale, upstream);
      }
    });
  }

  LOSSD_DEVICE void WriteOneMassGradient(const Tile& tile, int64_t first, float row_scale,
                                         float upstream) {
    if constexpr (!Shape::kKeepsRow) LoadLogits(tile);
    const float block_maximum = BlockMaximum(first);
    const float base = BaseOf(block_maximum);
    const float scale = BlockFactor(block_maximum, maximum_) * row_scale;
    const int target = TargetFrom(first);
    tile.Store(args_.grad_logits, [&](int q, int c) {
      const float exp = Shape::kKeepsRow ? values_[q][c] : ExpOf(q, c, base);
      return Select(tile[q].Position(c) == target, LogitGradient(exp, total_mass_, scale, upstream),
                    MasslessGradient(exp, scale));
    });
  }

  LOSSD_DEVICE void WriteSpreadGradients(const Tile& tile, int64_t first, float row_scale,
                                         float upstream) {
    if constexpr (!Shape::kKeepsRow) {
      LoadMasses(tile, first);
      LoadLogits(tile);
    }
    if (args_.grad_logits.data != nullptr) {
      const float block_maximum = BlockMaximum(first);
      const float base = BaseOf(block_maximum);
      const float scale = BlockFactor(block_maximum, maximum_) * row_scale;
      tile.Store(args_.grad_logits, [&](int q, int c) {
        return LogitGradient(ExpOf(q, c, base), masses_[q][c], scale, upstream);
      });
    }
    if (args_.grad_probabilities.data == nullptr) return;
    TileValues weights;
    LoadWeights(tile, first, weights);
    const float log_sum = Log(exp_sum_);
    const Smoothing smoothing = SmoothingOf(args_);
    tile.Store(args_.grad_probabilities, [&](int q, int c) {
      return ProbabilityGradient(Surprise(values_[q][c], maximum_, log_sum), weights[q][c],
                                 smoothing, upstream);
    });
  }

  LOSSD_DEVICE void Clear() const {
    if (threadIdx.x == 0) args_.losses[row_] = 0.0F;
    if (args_.grad_logits.data == nullptr) return;
    ForEachTile(args_.classes, [&](const Tile& tile, int64_t /*first*/) {
      tile.Store(args_.grad_logits, [](int, int) { return 0.0F; });
    });
  }

  const CrossEntropy& args_;
  const int64_t row_;
  const bool exists_;
  const int64_t start_;
  const int64_t target_;
  const bool counts_;
  const int64_t width_per_warp_;
  TileValues values_;  // Logits. With one mass, their exponentials replace them.
  TileValues masses_;
  bool has_target_ = false;
  bool is_first_maximum_ = false;
  float target_logit_ = 0.0F;
  float maximum_ = 0.0F;
  float held_[kKeptBlocks] = {};  // Blocks' maxima, as the shape allows.
  float exp_sum_ = 0.0F;
  float total_mass_ = 0.0F;
  float shortfall_ = 0.0F;
};

template <class Shape, bool kOneMass>
LOSSD_INLINE bool StagesWeights(const CrossEntropy& args) {
  return Shape::kKeepsRow && !kOneMass && args.class_weights.data != nullptr;
}

// Left to itself, ptxas would spill to fit several blocks of huge rows on a multiprocessor.
template <class Shape, bool kOneMass>
__global__ void __launch_bounds__(Shape::kMostThreads, std::is_same_v<Shape, HugeRows> ? 1 : 0)
    SoftmaxLoss(const __grid_constant__ CrossEntropy args, int64_t width_per_warp) {
  if (StagesWeights<Shape, kOneMass>(args)) {
    const unsigned threads = blockDim.x * blockDim.y;
    for (unsigned c = threadIdx.y * blockDim.x + threadIdx.x; c < args.classes; c += threads) {
      staged_weights[c] = Load(args.class_weights, c);
    }
    __syncthreads();
  }
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < args.outer * args.inner;
       first += step) {
    Row<Shape, kOneMass>(args, first + threadIdx.y, width_per_warp).Run();
  }
}

template <class Shape, bool kOneMass>
cudaError_t LaunchAs(const CrossEntropy& args, const LaunchContext& context) {
  constexpr int kRowsForEachStaging = 16;  // So that the weights add little to the bytes read.
  const RowLayout layout = Shape::Layout(args.classes);
  Grid grid = {BlocksFor(args.outer * args.inner, layout.threads.y, context), layout.threads};
  if (StagesWeights<Shape, kOneMass>(args)) {
    grid.blocks.x = Least(grid.blocks.x, CeilDiv(args.outer * args.inner, kRowsForEachStaging));
    grid.shared_bytes = args.classes * sizeof(float);
  }
  return Start(SoftmaxLoss<Shape, kOneMass>, grid, context, args, layout.width_per_warp);
}

template <class Shape>
cudaError_t LaunchAs(const CrossEntropy& args, const LaunchContext& context) {
  return HasOneMass(args) ? LaunchAs<Shape, true>(args, context)
                          : LaunchAs<Shape, false>(args, context);
}

}  // namespace

cudaError_t Launch(const CrossEntropy& args, const LaunchContext& context) {
  if (args.classes <= NarrowRows::kMostWidth) return LaunchAs<NarrowRows>(args, context);
  if (args.classes <= ShortRows::kMostWidth) return LaunchAs<ShortRows>(args, context);
  if (args.classes <= WideRows::kMostWidth) return LaunchAs<WideRows>(args, context);
  return LaunchAs<HugeRows>(args, context);
}

}  // namespace lossd::kernels::cuda
