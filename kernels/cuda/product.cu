// A block computes a square of the result, and each thread a smaller square of that in registers.
// Slabs of both operands pass through shared memory, the next being fetched while one is used.

#include <algorithm>

#include "kernels/cuda/quads.cuh"
#include "kernels/math/elements.h"

namespace lossd::kernels::cuda {
namespace {

constexpr int kSlab = 16;  // The depth of a slab.
static_assert(kSegment % kSlab == 0);

template <int kBlockSide, int kThreadSide>
struct Square {
  static constexpr int kSide = kBlockSide;
  static constexpr int kEach = kThreadSide;
  static constexpr int kThreadsAcross = kSide / kEach;
  static constexpr int kThreads = kThreadsAcross * kThreadsAcross;

  // On a multiprocessor, which limits the registers.
  static constexpr int LeastBlocks(bool has_totals) {
    return kEach == kQuad ? (has_totals ? 8 : 10) : (has_totals ? 1 : 2);
  }

  // Padded, so that a transposing store spreads over the banks.
  using Slab = float[kSlab][kSide + kQuad];

  // A thread's rows, like its columns, come in quads that lie between those of the other threads.
  static LOSSD_DEVICE int QuadStart(int thread, int q) {
    return (q * kThreadsAcross + thread) * kQuad;
  }
};

using LargeSquare = Square<128, 8>;
using SmallSquare = Square<32, 4>;

// An operand, whose rows or columns are its "sides".
struct Operand {
  FloatsIn values;
  int64_t sides;
  int64_t side_stride;
  int64_t depth_stride;
  // Whether its quads lie along the sides, and not along the depth.
  bool along_sides = side_stride == 1 && sides > 1;
  int64_t element_size = ElementSize(values.type);
  int64_t slab_bytes = kSlab * depth_stride * element_size;
  int64_t step_bytes = 0;  // From one of a thread's quads to its next, by SlabMover::Prepared.
};

Operand LeftOf(const Product& args) {
  return {args.left.values, args.rows, args.left.row_stride, args.left.column_stride};
}

Operand RightOf(const Product& args) {
  return {args.right.values, args.columns, args.right.column_stride, args.right.row_stride};
}

// Whether each of its quads is either one access or wholly absent.
bool IsAligned(const Operand& operand, int64_t depth) {
  const bool has_whole_quads =
      operand.along_sides
          ? operand.sides % kQuad == 0 && operand.depth_stride % kQuad == 0
          : operand.depth_stride == 1 && depth % kQuad == 0 && operand.side_stride % kQuad == 0;
  const auto address = reinterpret_cast<uintptr_t>(operand.values.data);
  return has_whole_quads && operand.values.type != DType::kFloat64 &&
         address % (kQuad * operand.element_size) == 0;
}

// A thread's share of moving an operand's slabs, in order, in quads along the axis whose elements
// adjoin. If the operand is aligned, that takes one pointer and next to no arithmetic.
template <class Square, bool kAligned>
class SlabMover {
 public:
  static Operand Prepared(Operand operand) {
    operand.step_bytes =
        operand.element_size * (operand.along_sides ? kTurn / Square::kSide * operand.depth_stride
                                                    : kTurn / kSlab * operand.side_stride);
    return operand;
  }

  // The last slab has `last_depth` of the operand's depth.
  LOSSD_DEVICE SlabMover(const Operand& operand, int64_t first_side, int64_t first_k,
                         int last_depth, float padding)
      : operand_(operand),
        slot_(Depth(0) * kLine + Side(0)),
        padding_(padding),
        next_(static_cast<const std::byte*>(operand.values.data) +
              ((first_side + Side(0)) * operand.side_stride +
               (first_k + Depth(0)) * operand.depth_stride) *
                  operand.element_size) {
    const auto sides = static_cast<int>(Least(operand.sides - first_side, Square::kSide));
    Unrolled<2 * kQuads>([&](int n) {
      const int across = sides - Side(n % kQuads);
      const int deep = (n < kQuads ? kSlab : last_depth) - Depth(n % kQuads);
      if (across > 0 && deep > 0)
        counts_ |= Least(operand.along_sides ? across : deep, kQuad) << (n * kCountBits);
    });
  }

  // The first of the `slabs` that are left, which may be none.
  LOSSD_DEVICE void Fetch(int slabs) {
    const uint32_t counts = counts_ >> (std::max(2 - slabs, 0) * kQuads * kCountBits);
    const auto count = [&](int q) {
      return static_cast<int>(counts >> (q * kCountBits)) & ((1 << kCountBits) - 1);
    };
    if constexpr (kAligned) {
      FetchAligned(count);
    } else {
      Unrolled<kQuads>([&](int q) {
        const Quad quad = {0, 0, count(q), operand_.along_sides ? 1 : operand_.depth_stride};
        fetched_[q] = cuda::Fetch({Address(q), operand_.values.type}, quad, padding_);
      });
    }
    next_ += operand_.slab_bytes;
  }

  LOSSD_DEVICE void Put(typename Square::Slab& slab) {
    if (IsHalf(operand_.values.type)) {
      Unrolled<kQuads>([&](int q) {
        const Four<float> values = Widen(operand_.values.type, fetched_[q]);
        ForEachOfFour([&](int c) { fetched_[q][c] = ToBits(values[c]); });
      });
    }
    auto* const first = reinterpret_cast<uint32_t*>(&slab[0][0]) + slot_;
    if (operand_.along_sides) {
      Unrolled<kQuads>([&](int q) {
        *reinterpret_cast<Fetched*>(first + q * (kTurn / Square::kSide) * kLine) = fetched_[q];
      });
    } else {
      Unrolled<kQuads>([&](int q) {
        ForEachOfFour([&](int c) { first[c * kLine + q * (kTurn / kSlab)] = fetched_[q][c]; });
      });
    }
  }

 private:
  static constexpr int kQuads = kSlab * Square::kSide / kQuad / Square::kThreads;
  static constexpr int kLine = std::extent_v<typename Square::Slab, 1>;
  static constexpr int kCountBits = 4;
  static constexpr int kTurn =
      Square::kThreads * kQuad;  // The elements of a quad from each thread.

  LOSSD_DEVICE int Side(int q) const {
    const unsigned element = threadIdx.x * kQuad;
    return operand_.along_sides ? element % Square::kSide : element / kSlab + q * (kTurn / kSlab);
  }
  LOSSD_DEVICE int Depth(int q) const {
    const unsigned element = threadIdx.x * kQuad;
    return operand_.along_sides ? element / Square::kSide + q * (kTurn / Square::kSide)
                                : element % kSlab;
  }
  LOSSD_DEVICE const std::byte* Address(int q) const { return next_ + q * operand_.step_bytes; }

  template <class Count>
  LOSSD_DEVICE void FetchAligned(Count count) {
    const bool is_half = operand_.values.type != DType::kFloat32;
    const auto fetch = [&](auto is_present) {
      if (is_half) {
        Unrolled<kQuads>([&](int q) {
          if (!is_present(q)) return;
          const uint2 pairs = *reinterpret_cast<const uint2*>(Address(q));
          fetched_[q] = {pairs.x, pairs.y};
        });
      } else {
        Unrolled<kQuads>([&](int q) {
          if (is_present(q)) fetched_[q] = *reinterpret_cast<const Fetched*>(Address(q));
        });
      }
    };
    if (count(kQuads - 1) > 0) return fetch([](int) { return true; });
    // A zero has the same bits in both 16-bit types.
    const uint32_t padding = ToBits(padding_) | (is_half ? ToBits(padding_) >> 16 : 0);
    Unrolled<kQuads>([&](int q) { fetched_[q] = {padding, padding, padding, padding}; });
    fetch([&](int q) { return count(q) > 0; });
  }

  const Operand& operand_;
  const int slot_;  // Of its first element, in a slab.
  const float padding_;
  uint32_t counts_ = 0;    // The elements of each quad: in most slabs, and then in the last.
  const std::byte* next_;  // This thread's first element of the next slab.
  Fetched fetched_[kQuads];
};

// A thread's square of the result.
template <class Square>
class Accumulators {
 public:
  LOSSD_DEVICE explicit Accumulators(float value) {
    ForEach([&](int i, int q) { values_[i][q] = {value, value, value, value}; });
  }

  LOSSD_DEVICE void LoadCarried(const Product& args, int64_t first_row, int64_t first_column) {
    ForEach([&](int i, int q) {
      const int64_t row = first_row + RowQuad(i / kQuad) + i % kQuad;
      const int64_t column = first_column + ColumnQuad(q);
      const Quad quad =
          QuadAt(row * args.columns + column, row < args.rows ? args.columns - column : 0);
      values_[i][q] = Widen(DType::kFloat32, Fetch({args.carried}, quad));
    });
  }

  // Of half a slab.
  template <int kHalf>
  LOSSD_DEVICE void AddProducts(const typename Square::Slab& left,
                                const typename Square::Slab& right) {
    LOSSD_UNROLL
    for (int k = kHalf * kSlab / 2; k < (kHalf + 1) * kSlab / 2; ++k) {
      float rows[Square::kEach];
      float columns[Square::kEach];
      Unrolled<kQuads>([&](int q) {
        const Four<float> down = LoadFour(&left[k][RowQuad(q)]);
        const Four<float> across = LoadFour(&right[k][ColumnQuad(q)]);
        ForEachOfFour([&](int c) {
          rows[q * kQuad + c] = down[c];
          columns[q * kQuad + c] = across[c];
        });
      });
      ForEach([&](int i, int q) {
        ForEachOfFour([&](int c) {
          values_[i][q][c] = Fma(rows[i], columns[q * kQuad + c], values_[i][q][c]);
        });
      });
    }
  }

  LOSSD_DEVICE void Add(const Accumulators& other) {
    ForEach([&](int i, int q) {
      ForEachOfFour([&](int c) { values_[i][q][c] += other.values_[i][q][c]; });
    });
  }

  // Adds the bias. The result's first element is `out_start` of `args.out`.
  LOSSD_DEVICE void Write(const Product& args, int64_t first_row, int64_t first_column,
                          int64_t out_start) {
    LOSSD_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int64_t column = first_column + ColumnQuad(q);
      Four<float> bias = {-0.0F, -0.0F, -0.0F, -0.0F};
      if (args.bias.data != nullptr) {
        const Quad quad =
            QuadAt(column * args.bias_stride, args.columns - column, args.bias_stride);
        bias = Widen(args.bias.type, Fetch(args.bias, quad));
      }
      LOSSD_UNROLL
      for (int i = 0; i < Square::kEach; ++i) {
        const int64_t row = first_row + RowQuad(i / kQuad) + i % kQuad;
        if (row >= args.rows) continue;
        ForEachOfFour([&](int c) { values_[i][q][c] += bias[c]; });
        StoreQuad(args.out, QuadAt(out_start + row * args.columns + column, args.columns - column),
                  values_[i][q]);
      }
    }
  }

 private:
  static constexpr int kQuads = Square::kEach / kQuad;

  // A warp is 4 threads down and 8 across, so that it reads few distinct quads of either slab.
  static constexpr int kLanesAcross = 8;
  static constexpr int kWarpsAcross = Square::kThreadsAcross / kLanesAcross;

  static LOSSD_DEVICE int RowQuad(int q) {
    return Square::QuadStart(
        WarpInBlock() / kWarpsAcross * (kWarp / kLanesAcross) + Lane() / kLanesAcross, q);
  }
  static LOSSD_DEVICE int ColumnQuad(int q) {
    return Square::QuadStart(WarpInBlock() % kWarpsAcross * kLanesAcross + Lane() % kLanesAcross,
                             q);
  }

  template <class Body>
  static LOSSD_DEVICE void ForEach(Body body) {
    LOSSD_UNROLL
    for (int i = 0; i < Square::kEach; ++i) {
      LOSSD_UNROLL
      for (int q = 0; q < kQuads; ++q) body(i, q);
    }
  }

  Four<float> values_[Square::kEach][kQuads];
};

struct Corner {
  int64_t row;
  int64_t column;
};

// Squares are numbered down the columns.
template <class Square>
LOSSD_DEVICE Corner CornerOf(const Product& args, unsigned square) {
  const auto down = static_cast<unsigned>(CeilDiv(args.rows, Square::kSide));
  return {int64_t{square % down} * Square::kSide, int64_t{square / down} * Square::kSide};
}

// Each y of the grid takes `span` of the depth, and writes a result of its own. Without
// `kManySegments` that is at most one segment, which saves the registers of a running total.
//
// Only -0 changes no value that it is added to, a chain that has underflowed to -0 included. So
// totals start at -0, and slabs are padded with -0 on the left and +0 on the right.
template <class Square, bool kManySegments, bool kAligned>
__global__ void __launch_bounds__(Square::kThreads, Square::LeastBlocks(kManySegments))
    MultiplySquares(const __grid_constant__ Product args,
                    const __grid_constant__ Operand left_operand,
                    const __grid_constant__ Operand right_operand, int64_t span) {
  __shared__ __align__(16) typename Square::Slab left_slabs[2];
  __shared__ __align__(16) typename Square::Slab right_slabs[2];
  // Two blocks of large squares have the registers for only one operand in flight.
  constexpr bool kTakesTurns = std::is_same_v<Square, LargeSquare> && !kManySegments;
  const int64_t begin = blockIdx.y * span;
  const int64_t own_depth = Least(args.depth - begin, span);
  const auto slabs = static_cast<int>(CeilDiv(own_depth, kSlab));
  const int last_depth = static_cast<int>((own_depth - 1) & (kSlab - 1)) + 1;
  const auto [first_row, first_column] = CornerOf<Square>(args, blockIdx.x);
  SlabMover<Square, kAligned> left(left_operand, first_row, begin, last_depth, -0.0F);
  SlabMover<Square, kAligned> right(right_operand, first_column, begin, last_depth, 0.0F);
  Accumulators<Square> chain(0.0F);
  if (!kManySegments && args.carried != nullptr) chain.LoadCarried(args, first_row, first_column);
  Accumulators<Square> total(-0.0F);
  // The first turn only fetches, and the last fetches nothing but padding.
  for (int slab = -1; slab < slabs; ++slab) {
    const int current = slab & 1;
    const int later = slabs - (slab + 1);
    left.Fetch(later);
    if (!kTakesTurns) right.Fetch(later);
    if (slab >= 0) chain.template AddProducts<0>(left_slabs[current], right_slabs[current]);
    if (kTakesTurns) {
      left.Put(left_slabs[1 - current]);
      right.Fetch(later);
    }
    if (slab >= 0) chain.template AddProducts<1>(left_slabs[current], right_slabs[current]);
    if (!kTakesTurns) left.Put(left_slabs[1 - current]);
    right.Put(right_slabs[1 - current]);
    if (kManySegments && later > 0 && slab >= 0 && (slab + 1) % (kSegment / kSlab) == 0) {
      total.Add(chain);
      chain = Accumulators<Square>(0.0F);
    }
    __syncthreads();  // One barrier is enough, since the two slabs take turns.
  }
  if (kManySegments) chain.Add(total);
  // Hides that this is the same corner, which would otherwise keep registers through the loop.
  unsigned square = blockIdx.x;
  asm volatile("" : "+r"(square));
  const Corner corner = CornerOf<Square>(args, square);
  chain.Write(args, corner.row, corner.column, blockIdx.y * args.rows * args.columns);
}

// `chains` is [segments, rows, columns].
__global__ void __launch_bounds__(kBlockThreads)
    AddSegments(const Product args, const float* chains, int64_t segments) {
  const int64_t count = args.rows * args.columns;
  ThreadLoop(count, [&](int64_t i) {
    float total = chains[i];
    for (int64_t segment = 1; segment < segments; ++segment) total += chains[segment * count + i];
    if (args.bias.data != nullptr) total += Load(args.bias, i % args.columns * args.bias_stride);
    Store(args.out, i, total);
  });
}

struct Plan {
  bool large;
  int64_t squares;
  int64_t segments;
  bool splits;  // Each segment gets blocks of its own, which write their chains to scratch.
};

// Large squares use the arithmetic best, but only if there are enough to occupy the GPU.
Plan PlanFor(const Product& args, int multiprocessors, int64_t scratch_bytes) {
  const int64_t segments = CeilDiv(args.depth, kSegment);
  const auto plan = [&](bool large, int side, int blocks_each) {
    const int64_t squares = CeilDiv(args.rows, side) * CeilDiv(args.columns, side);
    const bool splits =
        segments > 1 && segments <= kMostBlocksInY && squares < blocks_each * multiprocessors &&
        args.rows * args.columns * segments <= scratch_bytes / int64_t{sizeof(float)};
    return Plan{large, squares, segments, splits};
  };
  const Plan large = plan(true, LargeSquare::kSide, 2);
  const bool fills_squares = 2 * Least(args.rows, args.columns) > LargeSquare::kSide;
  const bool fills_gpu = 2 * large.squares * (large.splits ? segments : 1) >= multiprocessors;
  return fills_squares && fills_gpu ? large : plan(false, SmallSquare::kSide, 16);
}

template <class Square, bool kAligned>
cudaError_t LaunchAs(const Product& args, const Plan& plan, const LaunchContext& context) {
  // A block for each square, since a loop would take registers. More would need 128 GiB of results.
  if (plan.squares > INT32_MAX) return cudaErrorInvalidConfiguration;
  Grid grid = {static_cast<unsigned>(plan.squares), Square::kThreads};
  const Operand left = SlabMover<Square, kAligned>::Prepared(LeftOf(args));
  const Operand right = SlabMover<Square, kAligned>::Prepared(RightOf(args));
  if (!plan.splits) {
    return Start(plan.segments > 1 ? MultiplySquares<Square, true, kAligned>
                                   : MultiplySquares<Square, false, kAligned>,
                 grid, context, args, left, right, args.depth);
  }
  auto* const chains = reinterpret_cast<float*>(context.scratch);
  Product parts = args;
  parts.bias = {};
  parts.out = {chains};
  grid.blocks.y = plan.segments;
  LOSSD_CUDA_TRY(
      Start(MultiplySquares<Square, false, kAligned>, grid, context, parts, left, right, kSegment));
  return Start(AddSegments, ThreadForEach(args.rows * args.columns, context), context, args, chains,
               plan.segments);
}

}  // namespace

int64_t ScratchBytes(const Product& args, int multiprocessors) {
  constexpr int64_t kMostScratchBytes = 256 << 20;
  const Plan plan = PlanFor(args, multiprocessors, kMostScratchBytes);
  return plan.splits ? plan.segments * args.rows * args.columns * int64_t{sizeof(float)} : 0;
}

cudaError_t Launch(const Product& args, const LaunchContext& context) {
  const Plan plan = PlanFor(args, context.multiprocessors, context.scratch_bytes);
  if (IsAligned(LeftOf(args), args.depth) && IsAligned(RightOf(args), args.depth)) {
    return plan.large ? LaunchAs<LargeSquare, true>(args, plan, context)
                      : LaunchAs<SmallSquare, true>(args, plan, context);
  }
  return plan.large ? LaunchAs<LargeSquare, false>(args, plan, context)
                    : LaunchAs<SmallSquare, false>(args, plan, context);
}

}  // namespace lossd::kernels::cuda
