// Dot products of 16-bit integers, into a block of 32-bit sums that is then scaled row by row.

#include "kernels/math/exact_product.h"

#include "kernels/cpu/exact_blocks.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/rounded_groups.h"
#include "kernels/cpu/tiles.h"
#include "kernels/math/outliers.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

using Integers = hn::Vec<IntegerTag>;

// A patch of sums fills the registers. NEON needs two of them for each vector of sums.
constexpr int kPatchRows = kLanes == 16 ? 8 : 4;
constexpr int kPatchVectors = 3;
static_assert(kProductRowStep % kPatchRows == 0 &&
              kProductColumnStep % (kPatchVectors * kLanes) == 0);

// With no more pairs at a time, a patch's columns stay in or near the L1 cache for all the rows.
constexpr int64_t kMostPairs = 384;
constexpr int64_t kPairsAhead = 32;

struct Patch {
  const int32_t* left;
  const int32_t* right;
  int64_t group_stride;
  int64_t pairs;
  int32_t* sums;
  int64_t sums_stride;
  bool goes_on;  // From what `sums` holds.
};

// A vector of sums. GCC copies Highway's type between registers in every turn of a loop.
class Sums {
 public:
  LOSSD_INLINE void AddProducts(Integers left, Integers right) {
    const hn::Repartition<int16_t, IntegerTag> halves;
    auto lanes = Lanes(hn::ReorderWidenMulAccumulate(IntegerTag(), hn::BitCast(halves, left),
                                                     hn::BitCast(halves, right), vector(), more_)
                           .raw);
#if HWY_ARCH_X86
    asm volatile("" : "+v"(lanes));  // Else all products come before any sum, and are spilled.
#endif
    lanes_ = lanes;
  }

  LOSSD_INLINE Integers Total() const { return hn::RearrangeToOddPlusEven(vector(), more_); }

 private:
  using Lanes [[gnu::vector_size(kLanes * sizeof(int32_t))]] = int32_t;

  LOSSD_INLINE Integers vector() const { return Integers{decltype(Integers().raw)(lanes_)}; }

  Lanes lanes_ = {};
  Integers more_ = hn::Zero(IntegerTag());  // x86 leaves these alone.
};

template <int kVectors>
HWY_NOINLINE void MultiplyPatch(const Patch patch) {
  const IntegerTag tag;
  Sums sums[kPatchRows * kVectors];
  const int32_t* left = patch.left;
  const int32_t* right = patch.right;
  const int32_t* last = right + (kVectors - 1) * patch.group_stride;
  LOSSD_UNROLL
  for (int r = 0; r < kPatchRows; ++r) {
    PrefetchToL1(patch.sums + r * patch.sums_stride);
    PrefetchToL1(patch.sums + r * patch.sums_stride + int64_t{kVectors} * kLanes - 1);
  }
  for (int64_t pair = 0; pair < patch.pairs;
       ++pair, left += kLanes, right += kLanes, last += kLanes) {
    PrefetchToL1(left + kPairsAhead * kLanes);
    Integers columns[kVectors];
    LOSSD_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = hn::LoadU(tag, right + v * patch.group_stride);
    LOSSD_UNROLL
    for (int r = 0; r < kPatchRows; ++r) {
      const Integers row = hn::Set(tag, left[r]);
      if constexpr (HWY_TARGET == HWY_AVX2 && kVectors == kPatchVectors) {
        asm volatile("" : "+r"(last));  // It lacks a register for this one, so reads it each time.
        columns[kVectors - 1] = hn::LoadU(tag, last);
      }
      LOSSD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r * kVectors + v].AddProducts(row, columns[v]);
    }
  }
  LOSSD_UNROLL
  for (int i = 0; i < kPatchRows * kVectors; ++i) {
    int32_t* const at = patch.sums + i / kVectors * patch.sums_stride + i % kVectors * kLanes;
    const Integers sum = sums[i].Total();
    hn::StoreU(patch.goes_on ? hn::Add(sum, hn::LoadU(tag, at)) : sum, tag, at);
  }
}

class Block {
 public:
  Block(const ExactProduct& args, Range rows, Range columns, float* scratch)
      : args_(args),
        rows_(rows),
        columns_(columns),
        layout_(ExactScratchOf(args)),
        sums_(reinterpret_cast<int32_t*>(scratch)) {}

  void Run() const {
    Multiply(0, 0);
    if (args_.left.slices > 1) {
      Multiply(0, 1);
      Multiply(1, 0);
    }
    TileReader reader;
    const Slice biases = {columns_.begin * args_.bias_stride, width(), args_.bias_stride};
    const float* const bias =
        args_.bias.data != nullptr ? reader.Read(args_.bias, biases) : nullptr;
    for (int64_t row = rows_.begin; row < rows_.end; ++row) Finish(row, bias);
  }

 private:
  int64_t width() const { return columns_.end - columns_.begin; }

  int32_t* SumsOf(int a, int b, int64_t row) const {
    return sums_ + (2 * a + b) * layout_.size + (row - rows_.begin) * layout_.row_stride;
  }

  void Multiply(int a, int b) const {
    const int64_t pairs = PairsOf(args_.left);
    const int64_t run = pairs == 0 ? 1 : CeilDiv(pairs, CeilDiv(pairs, kMostPairs));
    for (int64_t first = 0; first == 0 || first < pairs; first += run) {
      for (int64_t column = columns_.begin; column < columns_.end;
           column += int64_t{kPatchVectors} * kLanes) {
        const int64_t vectors = CeilDiv(columns_.end - column, kLanes);
        const auto multiply = vectors > 2   ? MultiplyPatch<3>
                              : vectors > 1 ? MultiplyPatch<2>
                                            : MultiplyPatch<1>;
        for (int64_t row = rows_.begin; row < rows_.end; row += kPatchRows) {
          multiply({.left = LineOf(args_.left, a, row) + first * kLanes,
                    .right = LineOf(args_.right, b, column) + first * kLanes,
                    .group_stride = pairs * kLanes,
                    .pairs = Least(run, pairs - first),
                    .sums = SumsOf(a, b, row) + (column - columns_.begin),
                    .sums_stride = layout_.row_stride,
                    .goes_on = first > 0});
        }
      }
    }
  }

  void Finish(int64_t row, const float* bias) const {
    const Rounded left = args_.left;
    const Rounded right = args_.right;
    alignas(kCacheLine) float totals[kExactBlockColumns];
    ForEachVector(width(), [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
      const auto scaled = [&](int a, int b) LOSSD_LOOP_BODY {
        const Floats sum =
            hn::ConvertTo(FloatTag(), hn::LoadU(IntegerTag(), SumsOf(a, b, row) + i));
        return Scaled<Floats>(sum, left.steps[a * left.lines + row],
                              vector.Load(right.steps + b * right.lines + columns_.begin + i));
      };
      WholeVector::Store(SumOfSlices<Floats>(left.slices, scaled), totals + i);
    });
    const auto add = [&](auto term) LOSSD_LOOP_BODY {
      ForEachVector(width(), [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
        WholeVector::Store(WholeVector::Load(totals + i) + term(i, vector), totals + i);
      });
    };
    ForEachOutlier(args_.outliers, row, [&](float value, int64_t k) {
      TileReader reader;
      const float* const factors =
          reader.Read(args_.outliers.right, {k * right.lines + columns_.begin, width()});
      add([&](int64_t i, auto vector) { return Floats(value) * vector.Load(factors + i); });
    });
    const EarlierSums& earlier = args_.earlier;
    for (int n = earlier.count - 1; n >= 0; --n) {
      const float* const sums =
          earlier.first + n * earlier.matrix_stride + row * earlier.row_stride + columns_.begin;
      add([&](int64_t i, auto vector) { return vector.Load(sums + i); });
    }
    WriteTile(args_.out, {row * args_.out_stride + columns_.begin, width()},
              [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
                const Floats total = WholeVector::Load(totals + i);
                return bias != nullptr ? total + vector.Load(bias + i) : total;
              });
  }

  const ExactProduct& args_;
  const Range rows_;
  const Range columns_;
  const ExactScratch layout_;
  int32_t* const sums_;
};

}  // namespace

void RunExactProduct(const ExactProduct& args, Range rows, Range columns, float* scratch) {
  for (int64_t row = rows.begin; row < rows.end; row += kExactBlockRows) {
    for (int64_t column = columns.begin; column < columns.end; column += kExactBlockColumns) {
      Block(args, {row, Least(row + kExactBlockRows, rows.end)},
            {column, Least(column + kExactBlockColumns, columns.end)}, scratch)
          .Run();
    }
  }
}

}  // namespace lossd::kernels::LOSSD_ISA
