// A block computes a square of the result, and each thread a smaller square of that in registers.
// Slabs of both operands pass through shared memory, the next being fetched while one is used.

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
};

// A thread's share of moving an operand's slabs, in quads along the axis whose elements adjoin.
template <class Square>
class SlabMover {
 public:
  LOSSD_DEVICE SlabMover(const Operand& operand, int64_t first_side, float padding)
      : operand_(operand), first_side_(first_side), padding_(padding) {}

  LOSSD_DEVICE void Fetch(int64_t first_k, int64_t end_k) {
    LOSSD_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int64_t side = first_side_ + Side(q);
      const int64_t k = first_k + Depth(q);
      const int64_t origin = side * operand_.side_stride + k * operand_.depth_stride;
      const Quad quad = AlongSides() ? QuadAt(origin, k < end_k ? operand_.sides - side : 0)
                                     : QuadAt(origin, side < operand_.sides ? end_k - k : 0,
                                              operand_.depth_stride);
      fetched_[q] = cuda::Fetch(operand_.values, quad, padding_);
    }
  }

  LOSSD_DEVICE void Put(typename Square::Slab& slab) const {
    LOSSD_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const Four<float> values = Widen(operand_.values.type, fetched_[q]);
      if (AlongSides()) {
        *reinterpret_cast<Four<float>*>(&slab[Depth(q)][Side(q)]) = values;
      } else {
        ForEachOfFour([&](int c) { slab[Depth(q) + c][Side(q)] = values[c]; });
      }
    }
  }

 private:
  static constexpr int kQuads = kSlab * Square::kSide / kQuad / Square::kThreads;

  LOSSD_DEVICE bool AlongSides() const { return operand_.side_stride == 1 && operand_.sides > 1; }
  static LOSSD_DEVICE unsigned Element(int q) {
    return (q * Square::kThreads + threadIdx.x) * kQuad;
  }
  LOSSD_DEVICE int Side(int q) const {
    return AlongSides() ? Element(q) % Square::kSide : Element(q) / kSlab;
  }
  LOSSD_DEVICE int Depth(int q) const {
    return AlongSides() ? Element(q) / Square::kSide : Element(q) % kSlab;
  }

  const Operand operand_;
  const int64_t first_side_;
  const float padding_;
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

  LOSSD_DEVICE void AddProducts(const typename Square::Slab& left,
                                const typename Square::Slab& right) {
    LOSSD_UNROLL
    for (int k = 0; k < kSlab; ++k) {
      Four<float> rows[kQuads];
      Four<float> columns[kQuads];
      LOSSD_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        rows[q] = *reinterpret_cast<const Four<float>*>(&left[k][RowQuad(q)]);
        columns[q] = *reinterpret_cast<const Four<float>*>(&right[k][ColumnQuad(q)]);
      }
      ForEach([&](int i, int q) {
        ForEachOfFour([&](int c) {
          values_[i][q][c] = Fma(rows[i / kQuad][i % kQuad], columns[q][c], values_[i][q][c]);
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

  static LOSSD_DEVICE int RowQuad(int q) {
    return Square::QuadStart(threadIdx.x / Square::kThreadsAcross, q);
  }
  static LOSSD_DEVICE int ColumnQuad(int q) {
    return Square::QuadStart(threadIdx.x % Square::kThreadsAcross, q);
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

// Each y of the grid takes `span` of the depth, and writes a result of its own. Without
// `kManySegments` that is at most one segment, which saves the registers of a running total.
//
// Only -0 changes no value that it is added to, a chain that has underflowed to -0 included. So
// totals start at -0, and slabs are padded with -0 on the left and +0 on the right.
template <class Square, bool kManySegments>
__global__ void __launch_bounds__(Square::kThreads)
    MultiplySquares(const Product args, int64_t span) {
  __shared__ __align__(16) typename Square::Slab left_slabs[2];
  __shared__ __align__(16) typename Square::Slab right_slabs[2];
  const int64_t begin = blockIdx.y * span;
  const int64_t end = Least(args.depth, begin + span);
  const int64_t down = CeilDiv(args.rows, Square::kSide);
  const int64_t squares = down * CeilDiv(args.columns, Square::kSide);
  for (int64_t square = blockIdx.x; square < squares; square += gridDim.x) {
    const int64_t first_row = square % down * Square::kSide;
    const int64_t first_column = square / down * Square::kSide;
    SlabMover<Square> left(
        {args.left.values, args.rows, args.left.row_stride, args.left.column_stride}, first_row,
        -0.0F);
    SlabMover<Square> right(
        {args.right.values, args.columns, args.right.column_stride, args.right.row_stride},
        first_column, 0.0F);
    Accumulators<Square> chain(0.0F);
    if (!kManySegments && args.carried != nullptr) chain.LoadCarried(args, first_row, first_column);
    Accumulators<Square> total(-0.0F);
    // The first turn only fetches.
    for (int64_t k = begin - kSlab; k < end; k += kSlab) {
      const int current = static_cast<int>(k & kSlab) / kSlab;
      const bool more = k + kSlab < end;
      if (more) {
        left.Fetch(k + kSlab, end);
        right.Fetch(k + kSlab, end);
      }
      if (k >= begin) chain.AddProducts(left_slabs[current], right_slabs[current]);
      if (more) {
        left.Put(left_slabs[1 - current]);
        right.Put(right_slabs[1 - current]);
      }
      if (kManySegments && more && k >= begin && (k + kSlab) % kSegment == 0) {
        total.Add(chain);
        chain = Accumulators<Square>(0.0F);
      }
      __syncthreads();  // One barrier is enough, since the two slabs take turns.
    }
    if (kManySegments) chain.Add(total);
    chain.Write(args, first_row, first_column, blockIdx.y * args.rows * args.columns);
  }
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

template <class Square>
cudaError_t LaunchAs(const Product& args, const Plan& plan, const LaunchContext& context) {
  Grid grid = {BlocksFor(plan.squares, 1, context), Square::kThreads};
  if (!plan.splits) {
    return Start(plan.segments > 1 ? MultiplySquares<Square, true> : MultiplySquares<Square, false>,
                 grid, context, args, args.depth);
  }
  auto* const chains = reinterpret_cast<float*>(context.scratch);
  Product parts = args;
  parts.bias = {};
  parts.out = {chains};
  grid.blocks.y = plan.segments;
  LOSSD_CUDA_TRY(Start(MultiplySquares<Square, false>, grid, context, parts, kSegment));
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
  return plan.large ? LaunchAs<LargeSquare>(args, plan, context)
                    : LaunchAs<SmallSquare>(args, plan, context);
}

}  // namespace lossd::kernels::cuda
