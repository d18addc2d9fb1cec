// Look-ups wait on memory, so each kernel fetches the rows that it will need a few positions on.

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/register_sums.h"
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
  const auto part = [&](int64_t row) {
    return PartOfRow(RowInTable(lookup, row), lookup.width, columns);
  };
  const int64_t ahead = lookup.rows[Least(position + kRowsAhead, lookup.count - 1)];
  if (ahead != lookup.padding_row) Prefetch(TableOf(lookup, ahead), part(ahead));
  return reader.Read(TableOf(lookup, lookup.rows[position]), part(lookup.rows[position]));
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

LOSSD_INLINE int64_t SumBagInRegisters(const Bag& args, int64_t bag, int64_t place, float size) {
  const Lookup& lookup = args.lookup;
  const int64_t end = BagStart(args, bag + 1);
  return SumWholeVectors(lookup.width, [&](auto sums, int64_t column) LOSSD_LOOP_BODY {
    const auto address = [&](int64_t row) LOSSD_LOOP_BODY {
      return static_cast<const float*>(TableOf(lookup, row).data) +
             RowInTable(lookup, row) * lookup.width + column;
    };
    for (int64_t position = BagStart(args, bag); position < end; ++position) {
      const int64_t ahead = lookup.rows[Least(position + kRowsAhead, lookup.count - 1)];
      if (ahead != lookup.padding_row) sums.Prefetch(address(ahead));
      const int64_t row = lookup.rows[position];
      if (row != lookup.padding_row)
        sums.Add(address(row), LoadWeight(args.sample_weights, position));
    }
    if (args.mode == BagMode::kMean && size > 0.0F) sums.Divide(size);
    sums.Write(args.out, place * lookup.width + column);
  });
}

LOSSD_INLINE int64_t SumSegmentInRegisters(const SegmentSum& args, Range segment) {
  const int64_t width = args.lookup.width;
  return SumWholeVectors(width, [&](auto sums, int64_t column) LOSSD_LOOP_BODY {
    const float* const upstream = static_cast<const float*>(args.upstream.data) + column;
    for (int64_t sorted = segment.begin; sorted < segment.end; ++sorted) {
      const int64_t ahead = args.order[Least(sorted + kRowsAhead, args.lookup.count - 1)];
      sums.Prefetch(upstream + BagOf(args, ahead) * width);
      const int64_t position = args.order[sorted];
      const int64_t bag = BagOf(args, position);
      if (args.mode == BagMode::kMean) {
        sums.AddDivided(upstream + bag * width, args.trace.sizes[bag]);
      } else {
        sums.Add(upstream + bag * width, LoadWeight(args.sample_weights, position));
      }
    }
    if (args.divide_by_frequency) sums.Divide(static_cast<float>(segment.end - segment.begin));
    sums.Write(args.out, OutputRow(args, segment.begin) * width + column);
  });
}

void RunBagTile(const Bag& args, int64_t bag, float size, Slice columns) {
  const Lookup lookup = args.lookup;
  const Slice output = PartOfRow(PlaceOfBag(args, bag), lookup.width, columns);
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
  const Bag local = args;  // A copy, which the stores cannot alias.
  const bool is_plain = args.mode != BagMode::kMax && args.lookup.table.type == DType::kFloat32;
  const bool needs_size = args.mode == BagMode::kMean || args.trace.sizes != nullptr;
  for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
    const int64_t place = PlaceOfBag(local, bag);
    const float size = needs_size ? TraceBag(local, bag, place) : 0;
    const int64_t done = is_plain ? SumBagInRegisters(local, bag, place, size) : 0;
    ForEachTile(local.lookup.width - done, [&](int64_t first, int64_t count) {
      RunBagTile(args, bag, size, {done + first, count});
    });
  }
}

void RunSegmentSum(const SegmentSum& args, Range sorted_positions) {
  const SegmentSum local = args;  // A copy, which the stores cannot alias.
  const bool is_plain = args.mode != BagMode::kMax && args.upstream.type == DType::kFloat32;
  for (int64_t i = sorted_positions.begin; i < sorted_positions.end; ++i) {
    const Range segment = {i, SegmentEnd(local, i)};
    if (segment.end == i) continue;
    const int64_t done = is_plain ? SumSegmentInRegisters(local, segment) : 0;
    ForEachTile(local.lookup.width - done, [&](int64_t first, int64_t count) {
      RunSegmentTile(args, segment, {done + first, count});
    });
    i = segment.end - 1;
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
