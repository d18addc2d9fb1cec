// A block of threads goes through a row in rounds, with a tile for each warp. A tile stays in
// registers between its maximum and its sums, so a loss reads the row once. One warp then merges
// the sums. For a gradient, the last round is still in registers, and the others are read again.

#include <algorithm>

#include "kernels/cuda/cross_entropy_part.cuh"

// The BlockTable, and then the staged weights.
extern __shared__ __align__(16) float long_row_memory[];

namespace lossd::kernels::cuda {
namespace {

constexpr int kBlockTiles = kBlock / kTile;
static_assert(kBlockTiles == kQuad);

// What a kernel is compiled for. This one takes any arguments.
template <bool kHasOneMass>
struct AnyRows {
  using Tile = cuda::Tile<kTileQuads, TilesOfLongRow>;
  static constexpr bool kOneMass = kHasOneMass;
  static constexpr bool kIsPlain = false;
  static constexpr int kWarps = 12;  // More would not have the registers.
};

// Labels alone, and aligned, contiguous logits and gradients of one type. That needs so few
// registers that a block of threads can keep 32,768 classes.
template <DType kType>
struct PlainRows {
  using Tile = cuda::Tile<kTileQuads, PlainTilesOfLongRow<kType>>;
  static constexpr bool kOneMass = true;
  static constexpr bool kIsPlain = true;
  static constexpr int kWarps = 32;
};

// The rounds are counted back from the row's end, so that the one which stays is full.
struct Rounds {
  int tiles;
  int last_count;  // The classes of the last tile.
  int first;       // The first round's first tile, which may be negative.
  int last;        // The last round's.
  int shared_table_floats;
  float* spilled_tables;  // One for each block of threads, if shared memory is too small.
};

// A record for each block of classes: quads of its tiles' maxima, and of each of their sums.
template <class Rows>
class BlockTable {
 public:
  using Sums = SoftmaxSums<Rows::kOneMass>;
  static constexpr int kSums = sizeof(Sums) / sizeof(float);
  static constexpr int kFields = 1 + kSums;

  static LOSSD_INLINE int64_t FloatsFor(int64_t tiles) {
    return ((tiles + kBlockTiles - 1) & -kBlockTiles) * kFields;
  }

  LOSSD_DEVICE explicit BlockTable(const Rounds& rounds) : rounds_(rounds) {}

  LOSSD_DEVICE void PutMaximum(int tile, float maximum) const {
    Put(Index(tile, kMaxima) + (tile & (kBlockTiles - 1)), maximum);
  }

  LOSSD_DEVICE void PutSums(int tile, const Sums& sums) const {
    Unrolled<kSums>([&](int n) { Put(Index(tile, 1 + n) + (tile & (kBlockTiles - 1)), sums[n]); });
  }

  LOSSD_DEVICE float BlockMaximum(int tile) const {
    const Four<float> maxima = Get(tile, kMaxima);
    return fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
  }

  LOSSD_DEVICE BlockTerms Terms(int tile) const {
    const Four<float> terms = Get(tile, kTerms);
    return {terms[0], terms[1], terms[2], terms[3]};
  }

  // The rest are for one warp, each of whose threads takes a block.

  // Of the tiles before `end`.
  LOSSD_DEVICE float MaximumBefore(int end) const {
    float own = -kInfinity;
    ForOwnBlocks(end, [&](int tile) {
      const Four<float> maxima = Get(tile, kMaxima);
      ForEachOfFour([&](int c) { own = fmaxf(own, Select(tile + c < end, maxima[c], own)); });
    });
    return CombineThreads<kWarp>(own, Larger());
  }

  LOSSD_DEVICE Sums Merge(float maximum) const {
    WarpPairTree trees[kSums];
    Sums sums;
#pragma unroll 1
    for (int first = 0; first < rounds_.tiles; first += kWarp * kBlockTiles) {
      const int tile = first + Lane() * kBlockTiles;
      sums = tile < rounds_.tiles ? ShareOfBlock(tile, maximum) : Sums{};
      Unrolled<kSums>([&](int n) { sums[n] = CombineThreads<kWarp>(sums[n], Plus()); });
      if (rounds_.tiles <= kWarp * kBlockTiles) return sums;
      Unrolled<kSums>([&](int n) { trees[n].Add(sums[n]); });
    }
    Unrolled<kSums>([&](int n) { sums[n] = trees[n].Total(); });
    return sums;
  }

  // After Merge, whose sums they replace.
  LOSSD_DEVICE void PutTerms(float maximum, float exp_sum, float row_scale) const {
    ForOwnBlocks(rounds_.tiles, [&](int tile) {
      const float block_maximum = BlockMaximum(tile);
      const Four<float> terms = {BaseOf(block_maximum), Factor(block_maximum, maximum) * row_scale,
                                 maximum, exp_sum};
      ForEachOfFour([&](int c) { Put(Index(tile, kTerms) + c, terms[c]); });
    });
  }

 private:
  static constexpr int kMaxima = 0;
  static constexpr int kTerms = 1;

  static LOSSD_DEVICE int Index(int tile, int field) {
    return (tile & -kBlockTiles) * kFields + field * kBlockTiles;
  }

  // BlockFactor, in fewer instructions.
  static LOSSD_DEVICE float Factor(float block_maximum, float maximum) {
    return ExpProduct(block_maximum - maximum).Value();
  }

  template <class Body>
  static LOSSD_DEVICE void ForOwnBlocks(int end, Body body) {
#pragma unroll 1
    for (int tile = Lane() * kBlockTiles; tile < end; tile += kWarp * kBlockTiles) body(tile);
  }

  LOSSD_DEVICE bool IsShared() const { return Rows::kIsPlain || rounds_.spilled_tables == nullptr; }
  LOSSD_DEVICE float* Spilled() const {
    return rounds_.spilled_tables + blockIdx.x * FloatsFor(rounds_.tiles);
  }

  LOSSD_DEVICE void Put(int index, float value) const {
    if (!IsShared()) return __stwb(Spilled() + index, value);
    long_row_memory[index] = value;
  }

  LOSSD_DEVICE Four<float> Get(int tile, int field) const {
    if (IsShared()) return LoadFour(long_row_memory + Index(tile, field));
    const float* const from = Spilled() + Index(tile, field);
    return {from[0], from[1], from[2], from[3]};
  }

  LOSSD_DEVICE Sums ShareOfBlock(int tile, float maximum) const {
    Sums sums;
    Unrolled<kSums>([&](int n) {
      Four<float> parts = Get(tile, 1 + n);
      ForEachOfFour([&](int c) { parts[c] = Select(tile + c < rounds_.tiles, parts[c], 0.0F); });
      sums[n] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    });
    const float block_maximum = BlockMaximum(tile);
    sums[0] *= Factor(block_maximum, maximum);
    if constexpr (!Rows::kOneMass)
      sums[2] = BlockShortfall(sums[2], sums[1], block_maximum, maximum);
    return sums;
  }

  const Rounds& rounds_;
};

template <class Rows>
class LongRow {
 public:
  LOSSD_DEVICE LongRow(const CrossEntropy& args, const Rounds& rounds, int64_t row)
      : args_(args),
        rounds_(rounds),
        table_(rounds),
        held_(args, long_row_memory + rounds.shared_table_floats),
        row_(row),
        start_(Rows::kIsPlain ? row * args.classes : RowStart(args, row)) {}

  LOSSD_DEVICE void Run() {
    const Label label(args_, row_);
    if (!label.counts) return Clear();
    if (Rows::kOneMass || label.target >= 0) {
      target_tile_ = static_cast<int>(static_cast<uint64_t>(label.target) / kTile);
      target_in_tile_ = static_cast<int>(label.target) & (kTile - 1);
    }
    merges_ = target_tile_ < 0 && WarpInBlock() == 0;
    if (!Rows::kOneMass) upstream_ = Load(args_.upstream, row_);
    Summarize();
    __syncthreads();
    if (merges_) Merge();
    __syncthreads();
    // The next row writes the maxima before its first barrier, but the terms only after it.
    if (HasGradient(args_)) WriteGradients();
  }

 private:
  using Tile = typename Rows::Tile;

  LOSSD_DEVICE bool Exists(int tile) const {
    return static_cast<unsigned>(tile) < static_cast<unsigned>(rounds_.tiles);
  }
  static LOSSD_DEVICE int64_t FirstOf(int tile) { return int64_t{tile} * kTile; }
  LOSSD_DEVICE int64_t Stride() const { return Rows::kIsPlain ? 1 : args_.inner; }
  LOSSD_DEVICE int64_t Target() const {
    return target_tile_ < 0 ? -1 : FirstOf(target_tile_) + target_in_tile_;
  }
  LOSSD_DEVICE int TargetIn(int tile) const { return tile == target_tile_ ? target_in_tile_ : -1; }
  LOSSD_DEVICE Tile TileAt(int tile) const {
    const int count = tile + 1 < rounds_.tiles ? kTile : rounds_.last_count;
    return Tile::OfRow(start_, FirstOf(tile), count, Stride());
  }

  LOSSD_DEVICE void Summarize() {
#pragma unroll 1
    for (int round = rounds_.first;; round += Rows::kWarps) {
      const int tile = round + WarpInBlock();
      if (Exists(tile)) FindMaximum(tile);
      __syncthreads();
      const bool is_last = round == rounds_.last;
      if (Exists(tile)) {
        const float base = BaseOf(table_.BlockMaximum(tile));
        const auto sums = held_.Sum(TileAt(tile), base, is_last && HasGradient(args_));
        if (Lane() == 0) table_.PutSums(tile, sums);
      }
      if (is_last) return;
    }
  }

  LOSSD_DEVICE void FindMaximum(int tile) {
    const Tile part = TileAt(tile);
    held_.Read(part, FirstOf(tile), TargetIn(tile));
    const float maximum = held_.Maximum(part);
    if (Lane() == 0) table_.PutMaximum(tile, maximum);
    if (tile != target_tile_) return;
    merges_ = true;
    follows_a_maximum_ = held_.HasBefore(part, target_in_tile_, maximum);
  }

  LOSSD_DEVICE void Merge() {
    if (Rows::kOneMass) upstream_ = Load(args_.upstream, row_);
    const bool has_target = target_tile_ >= 0;
    const float target_logit = has_target ? Load(args_.logits, start_ + Target() * Stride()) : 0.0F;
    const float maximum = table_.MaximumBefore(rounds_.tiles);
    const RowTotals<Rows::kOneMass> row(args_, Target(), maximum, table_.Merge(maximum));
    mass_ = row.mass;
    if (HasGradient(args_))
      table_.PutTerms(maximum, row.exp_sum, SoftmaxScale(upstream_, row.mass, row.exp_sum));
    const bool is_correct = has_target && !follows_a_maximum_ && target_logit == maximum &&
                            IsNumber(row.exp_sum) && table_.MaximumBefore(target_tile_) < maximum;
    if (Lane() != 0) return;
    args_.losses[row_] = row.Loss(target_logit);
    if (is_correct && args_.correct != nullptr) Increment(args_.correct);
  }

  // Backwards, since the cache is likeliest to hold what was read last.
  LOSSD_DEVICE void WriteGradients() {
    int tile = rounds_.last + WarpInBlock();
#pragma unroll 1
    while (true) {
      if (Exists(tile)) {
        held_.WriteGradients(TileAt(tile), FirstOf(tile), TargetIn(tile), table_.Terms(tile), mass_,
                             upstream_);
      }
      tile -= Rows::kWarps;
      if (tile < 0) return;
      const Tile whole = Tile::OfRow(start_, FirstOf(tile), kTile, Stride());
      held_.Read(whole, FirstOf(tile), TargetIn(tile));
      held_.Prepare(whole, table_.Terms(tile).base);
    }
  }

  LOSSD_DEVICE void Clear() const {
    if (threadIdx.x == 0) args_.losses[row_] = 0.0F;
    if (args_.grad_logits.data == nullptr) return;
    for (int tile = WarpInBlock(); tile < rounds_.tiles; tile += Rows::kWarps)
      TileAt(tile).Clear(args_.grad_logits);
  }

  const CrossEntropy& args_;
  const Rounds& rounds_;
  const BlockTable<Rows> table_;
  CrossEntropyPart<Tile, Rows::kOneMass> held_;
  const int64_t row_;
  const int64_t start_;
  int target_tile_ = -1;
  int target_in_tile_ = 0;
  // One warp merges: that which reads the target, if there is one. It alone has the rest, but for
  // the upstream where every class has mass.
  bool merges_ = false;
  bool follows_a_maximum_ = false;  // Whether the target does, in its own tile.
  float mass_ = 0.0F;
  float upstream_ = 0.0F;
};

template <class Rows>
__global__ void __launch_bounds__(Rows::kWarps* kWarp, 1)
    SoftmaxOfLongRows(const __grid_constant__ CrossEntropy args,
                      const __grid_constant__ Rounds rounds) {
  StageWeights<Rows::kOneMass>(args, long_row_memory + rounds.shared_table_floats);
  // The tiles that the last block of classes lacks.
  if (threadIdx.x < (-rounds.tiles & (kBlockTiles - 1U)))
    BlockTable<Rows>(rounds).PutMaximum(rounds.tiles + static_cast<int>(threadIdx.x), -kInfinity);
  if constexpr (Rows::kIsPlain) {
    LongRow<Rows>(args, rounds, blockIdx.x).Run();  // It has not the registers for a loop.
  } else {
    for (int64_t row = blockIdx.x; row < args.outer * args.inner; row += gridDim.x)
      LongRow<Rows>(args, rounds, row).Run();
  }
}

// 0 if the table fits in shared memory.
int64_t SpilledTableBytes(const CrossEntropy& args) {
  constexpr int64_t kMostTilesInSharedMemory = 2048;
  const int64_t tiles = CeilDiv(args.classes, kTile);
  if (tiles <= kMostTilesInSharedMemory) return 0;
  return BlockTable<AnyRows<false>>::FloatsFor(tiles) * int64_t{sizeof(float)};
}

bool IsPlain(const CrossEntropy& args) {
  const auto is_aligned = [&](const void* data) {
    return reinterpret_cast<uintptr_t>(data) % (kQuad * ElementSize(args.logits.type)) == 0;
  };
  return args.inner == 1 && args.outer <= INT32_MAX && SpilledTableBytes(args) == 0 &&
         is_aligned(args.logits.data) && is_aligned(args.grad_logits.data) &&
         (args.grad_logits.data == nullptr || args.grad_logits.type == args.logits.type);
}

template <class Rows>
cudaError_t LaunchAs(const CrossEntropy& args, const LaunchContext& context) {
  const auto tiles = static_cast<int>(CeilDiv(args.classes, kTile));
  const int last =
      std::max(static_cast<int>(CeilDiv(tiles, kBlockTiles)) * kBlockTiles - Rows::kWarps, 0);
  Rounds rounds = {.tiles = tiles,
                   .last_count = static_cast<int>((args.classes - 1) % kTile + 1),
                   .first = last - static_cast<int>(CeilDiv(last, Rows::kWarps)) * Rows::kWarps,
                   .last = last};
  Grid grid = {Rows::kIsPlain ? static_cast<unsigned>(args.outer)
                              : BlocksFor(args.outer * args.inner, 1, context),
               static_cast<unsigned>(std::min(tiles, Rows::kWarps) * kWarp)};
  if (const int64_t each = SpilledTableBytes(args); each > 0 && grid.blocks.x > 0) {
    if (context.scratch_bytes < each) return cudaErrorMemoryAllocation;
    grid.blocks.x = Least(grid.blocks.x, context.scratch_bytes / each);
    rounds.spilled_tables = reinterpret_cast<float*>(context.scratch);
  } else {
    rounds.shared_table_floats = static_cast<int>(BlockTable<Rows>::FloatsFor(tiles));
    grid.shared_bytes = rounds.shared_table_floats * sizeof(float);
  }
  return Start(SoftmaxOfLongRows<Rows>, WithStagedWeights(grid, args), context, args, rounds);
}

}  // namespace

int64_t ScratchBytes(const CrossEntropy& args, int multiprocessors) {
  return Least(args.outer * args.inner, multiprocessors) * SpilledTableBytes(args);
}

cudaError_t LaunchOnLongRows(const CrossEntropy& args, const LaunchContext& context) {
  if (!HasOneMass(args)) return LaunchAs<AnyRows<false>>(args, context);
  switch (IsPlain(args) ? args.logits.type : DType::kFloat64) {
    case DType::kFloat32:
      return LaunchAs<PlainRows<DType::kFloat32>>(args, context);
    case DType::kBfloat16:
      return LaunchAs<PlainRows<DType::kBfloat16>>(args, context);
    case DType::kFloat16:
      return LaunchAs<PlainRows<DType::kFloat16>>(args, context);
    default:
      return LaunchAs<AnyRows<true>>(args, context);
  }
}

}  // namespace lossd::kernels::cuda
