// Look-ups wait on memory, so each kernel fetches the rows that it will need a few positions on.

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row_sum.h"
#include "kernels/math/bags.h"
#include "kernels/math/elements.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

constexpr int64_t kRowsAhead = 16;

// Columns [first, first + count) of a row-major array's row.
LOSSD_INLINE Slice PartOfRow(int64_t row, int64_t width, Slice columns) {
  return {row * width + columns.start, columns.count};
}

LOSSD_INLINE const float* ReadRow(const Lookup& lookup, int64_t position, Slice columns,
                                  TileReader& reader) {
  if (position + kRowsAhead < lookup.count) {
    Prefetch(lookup.table, PartOfRow(lookup.rows[position + kRowsAhead], lookup.width, columns));
  }
  return reader.Read(lookup.table, PartOfRow(lookup.rows[position], lookup.width, columns));
}

// A tile of running results. It is padded, so whole vectors may always be used on it.
class Accumulator {
 public:
  LOSSD_INLINE explicit Accumulator(int64_t count) : count_(count) {
    for (int64_t i = 0; i < count; i += kLanes) values_[i / kLanes] = 0.0F;
  }

  // Replaces each vector with next(i, vector, current).
  template <class Next>
  LOSSD_INLINE void Update(Next next) {
    ForEachVector(count_, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
      Floats& value = values_[static_cast<size_t>(i) / kLanes];
      value = next(i, vector, value);
    });
  }

  LOSSD_INLINE void Divide(float divisor) {
    Update([&](int64_t, auto, Floats value) { return value / divisor; });
  }

  LOSSD_INLINE void Write(FloatsOut out, Slice slice) const {
    WriteTile(out, slice, [&](int64_t i, auto) { return values_[i / kLanes]; });
  }

 private:
  Floats values_[kTile / kLanes];
  const int64_t count_;
};

// Positions travel through float lanes as bits, which no operation here changes.
float* WinnersAt(const BagTrace& trace, int64_t element) {
  return trace.winners != nullptr ? reinterpret_cast<float*>(trace.winners + element) : nullptr;
}

// The common case, a sum or mean of float32, with the sums in registers. Fewer instructions for
// each row let the processor wait for more rows at once.
template <int kVectors>
void SumInRegisters(const Bag& args, int64_t bag, float size, int64_t first_column) {
  const Lookup lookup = args.lookup;
  const FloatsIn weights = args.sample_weights;
  const float* const table = static_cast<const float*>(lookup.table.data) + first_column;
  Floats sums[kVectors];
  LOSSD_UNROLL
  for (Floats& sum : sums) sum = 0.0F;
  const int64_t end = BagStart(args, bag + 1);
  for (int64_t position = BagStart(args, bag); position < end; ++position) {
    // Every line: leaving the rest of a row to the hardware took twice as long on an EPYC.
    const float* const ahead =
        table + lookup.rows[Least(position + kRowsAhead, lookup.count - 1)] * lookup.width;
    for (size_t i = 0; i < kVectors * kLanes; i += kCacheLine / sizeof(float))
      PrefetchToL1(ahead + i);
    if (lookup.rows[position] == lookup.padding_row) continue;
    const float* const row = table + lookup.rows[position] * lookup.width;
    const Floats weight = LoadWeight(weights, position);
    LOSSD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[v] = Fma(WholeVector::Load(row + v * kLanes), weight, sums[v]);
    }
  }
  const bool divide = args.mode == BagMode::kMean && size > 0.0F;
  TileWriter writer(args.out, PartOfRow(bag, lookup.width, {first_column, kVectors * kLanes}));
  LOSSD_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    WholeVector::Store(Canonical(divide ? sums[v] / size : sums[v]), writer.data() + v * kLanes);
  }
}

// Returns the first column that it left undone.
template <int kVectors>
int64_t SumWholeVectors(const Bag& args, int64_t bag, float size, int64_t column) {
  for (; column + kVectors * kLanes <= args.lookup.width; column += kVectors * kLanes) {
    SumInRegisters<kVectors>(args, bag, size, column);
  }
  if constexpr (kVectors > 1) return SumWholeVectors<kVectors / 2>(args, bag, size, column);
  return column;
}

void RunBagTile(const Bag& args, int64_t bag, float size, Slice columns) {
  const Lookup lookup = args.lookup;
  const Slice output = PartOfRow(bag, lookup.width, columns);
  float* const winners = WinnersAt(args.trace, output.start);
  Accumulator result(columns.count);
  TileReader reader;
  bool first = true;
  const int64_t end = BagStart(args, bag + 1);
  for (int64_t position = BagStart(args, bag); position < end; ++position) {
    if (lookup.rows[position] == lookup.padding_row) continue;
    const float* const row = ReadRow(lookup, position, columns, reader);
    if (args.mode != BagMode::kMax) {
      const Floats weight = LoadWeight(args.sample_weights, position);
      result.Update([&](int64_t i, auto vector, Floats sum) {
        return Fma(vector.Load(row + i), weight, sum);
      });
      continue;
    }
    const Floats candidate = FromBits(Bits(static_cast<uint32_t>(position)));
    result.Update([&](int64_t i, auto vector, Floats maximum) {
      const Floats value = vector.Load(row + i);
      const Mask beats = Beats(value, maximum);
      if (winners != nullptr) {
        vector.Store(first ? candidate : Select(beats, candidate, vector.Load(winners + i)),
                     winners + i);
      }
      return first ? value : Select(beats, value, maximum);
    });
    first = false;
  }
  if (args.mode == BagMode::kMean && size > 0.0F) result.Divide(size);
  result.Write(args.out, output);
}

void RunSegmentTile(const SegmentSum& args, Range segment, Slice columns) {
  const int64_t width = args.lookup.width;
  const BagMode mode = args.mode;
  Accumulator result(columns.count);
  TileReader reader;
  for (int64_t sorted = segment.begin; sorted < segment.end; ++sorted) {
    if (sorted + kRowsAhead < args.lookup.count) {
      const int64_t ahead = args.order[sorted + kRowsAhead];
      Prefetch(args.upstream, PartOfRow(BagOf(args, ahead), width, columns));
      Prefetch(args.out, PartOfRow(OutputRow(args, sorted + kRowsAhead), width, columns));
    }
    const int64_t position = args.order[sorted];
    const int64_t bag = BagOf(args, position);
    const Slice slice = PartOfRow(bag, width, columns);
    const float* const upstream = reader.Read(args.upstream, slice);
    const float* const winners = WinnersAt(args.trace, slice.start);
    const Floats size = mode == BagMode::kMean ? args.trace.sizes[bag] : 1.0F;
    const Floats weight = LoadWeight(args.sample_weights, position);
    result.Update([&](int64_t i, auto vector, Floats sum) LOSSD_LOOP_BODY {
      Floats term = vector.Load(upstream + i);
      if (mode == BagMode::kMean) term = term / size;
      if (mode == BagMode::kMax) {
        const Bits winner = ToBits(vector.Load(winners + i));
        term = Select(SameBits(winner, static_cast<uint32_t>(position)), term, 0.0F);
      }
      return Fma(term, weight, sum);
    });
  }
  if (args.divide_by_frequency) result.Divide(static_cast<float>(segment.end - segment.begin));
  result.Write(args.out, PartOfRow(OutputRow(args, segment.begin), width, columns));
}

}  // namespace

void RunGather(const Gather& args, Range positions) {
  const Lookup lookup = args.lookup;
  TileReader reader;
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    ForEachTile(lookup.width, [&](int64_t first, int64_t count) {
      const float* const row = ReadRow(lookup, position, {first, count}, reader);
      WriteTile(args.out, PartOfRow(position, lookup.width, {first, count}),
                [&](int64_t i, auto vector) { return vector.Load(row + i); });
    });
  }
}

void RunBag(const Bag& args, Range bags) {
  const bool plain_sum = args.mode != BagMode::kMax && args.lookup.table.type == DType::kFloat32;
  for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
    const float size = TraceBag(args, bag);
    const int64_t done = plain_sum ? SumWholeVectors<8>(args, bag, size, 0) : 0;
    ForEachTile(args.lookup.width - done, [&](int64_t first, int64_t count) {
      RunBagTile(args, bag, size, {done + first, count});
    });
  }
}

void RunSegmentSum(const SegmentSum& args, Range sorted_positions) {
  for (int64_t i = sorted_positions.begin; i < sorted_positions.end; ++i) {
    const Range segment = {i, SegmentEnd(args, i)};
    if (segment.end == i) continue;
    ForEachTile(args.lookup.width, [&](int64_t first, int64_t count) {
      RunSegmentTile(args, segment, {first, count});
    });
  }
}

void RunLookupDots(const LookupDots& args, Range positions) {
  const Lookup lookup = args.lookup;
  TileReader readers[2];
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    const auto tile_sum = [&](int64_t first, int64_t count) {
      const float* const row = ReadRow(lookup, position, {first, count}, readers[0]);
      const float* const upstream = readers[1].Read(
          args.upstream, PartOfRow(args.bag_of[position], lookup.width, {first, count}));
      return TileSum(count, [&](int64_t i, auto vector) {
        return vector.Load(row + i) * vector.Load(upstream + i);
      });
    };
    const bool padding = lookup.rows[position] == lookup.padding_row;
    Store(args.out, position, padding ? 0.0F : RowSum(lookup.width, tile_sum));
  }
}

}  // namespace lossd::kernels::LOSSD_ISA
