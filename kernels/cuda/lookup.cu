// Look-ups and their gradients. A thread owns four columns of one result row, so that sums keep
// their order with no atomics, and neighbouring threads read neighbouring columns.

#include "kernels/cuda/quad_grid.cuh"
#include "kernels/cuda/tile.cuh"
#include "kernels/math/bags.h"
#include "kernels/math/elements.h"

namespace lossd::kernels::cuda {
namespace {

// Rows that a thread fetches before it adds the first of them.
constexpr int kRowsInFlight = 4;

// Where rows start between boundaries, quads are shifted back onto them, and reach further.
LOSSD_INLINE int64_t ShiftedWidth(int64_t width) {
  return width % kQuad == 0 ? width : width + kQuad - 1;
}

__global__ void __launch_bounds__(kBlockThreads) GatherRows(const Gather args) {
  const Lookup& lookup = args.lookup;
  QuadLoop(lookup.count, ShiftedWidth(lookup.width), [&](int64_t i, int64_t reach) {
    const int64_t start = lookup.rows[i] * lookup.width;
    const int64_t column = reach - (start & (kQuad - 1));
    const int first = column < 0 ? static_cast<int>(column) : 0;
    Quad quad = QuadAt(start + column, lookup.width - (column - first));
    quad.first = first;
    const Four<float> values = Widen(lookup.table.type, Fetch(lookup.table, quad));
    quad.start = i * lookup.width + column;
    StoreQuad(args.out, quad, values);
  });
}

// Four columns of a bag.
struct BagReduction {
  LOSSD_DEVICE void Add(const Bag& args, int64_t position, const Four<float>& values) {
    if (args.mode == BagMode::kMax) {
      ForEachOfFour([&](int c) {
        if (size > 0 && !Beats(values[c], result[c])) return;
        result[c] = values[c];
        winners[c] = static_cast<uint32_t>(position);
      });
    } else {
      const float weight = LoadWeight(args.sample_weights, position);
      ForEachOfFour([&](int c) { result[c] = Fma(values[c], weight, result[c]); });
    }
    ++size;
  }

  Four<float> result = {};
  Four<uint32_t> winners = {};
  int64_t size = 0;
};

// Bags of no width still have a trace.
LOSSD_INLINE int64_t BagColumns(const Bag& args) {
  return args.lookup.width == 0 ? 1 : args.lookup.width;
}

template <bool kHasTables>
__global__ void __launch_bounds__(kBlockThreads, kHasTables ? 4 : 5) ReduceBags(Bag args) {
  if (!kHasTables) {  // So that one table's code has none of the tests for several.
    args.lookup.tables = {};
    args.interleaves = false;
  }
  const Lookup& lookup = args.lookup;
  QuadLoop(args.bags, BagColumns(args), [&](int64_t bag, int64_t column) {
    const bool traces = column == 0 && args.trace.sizes != nullptr;
    const int64_t end = BagStart(args, bag + 1);
    const int64_t place = PlaceOfBag(args, bag);
    BagReduction reduction;
    for (int64_t i = BagStart(args, bag); i < end; i += kRowsInFlight) {
      int64_t rows[kRowsInFlight];
      Fetched fetched[kRowsInFlight];
      LOSSD_UNROLL
      for (int n = 0; n < kRowsInFlight; ++n) {
        rows[n] = i + n < end ? lookup.rows[i + n] : lookup.padding_row;
      }
      LOSSD_UNROLL
      for (int n = 0; n < kRowsInFlight; ++n) {
        fetched[n] =
            Fetch(TableOf(lookup, rows[n]), QuadOfRow(RowInTable(lookup, rows[n]), column,
                                                      lookup.width, rows[n] != lookup.padding_row));
      }
      LOSSD_UNROLL
      for (int n = 0; n < kRowsInFlight; ++n) {
        if (traces && i + n < end) args.trace.bag_of[i + n] = place;
        if (rows[n] == lookup.padding_row) continue;
        reduction.Add(args, i + n, Widen(lookup.table.type, fetched[n]));
      }
    }
    const auto size = static_cast<float>(reduction.size);
    if (traces) args.trace.sizes[place] = size;
    if (args.mode == BagMode::kMean && size > 0.0F) {
      ForEachOfFour([&](int c) { reduction.result[c] /= size; });
    }
    const Quad quad = QuadOfRow(place, column, lookup.width);
    StoreQuad(args.out, quad, reduction.result);
    if (args.trace.winners != nullptr && size > 0.0F)
      StoreBits(args.trace.winners, quad, reduction.winners);
  });
}

LOSSD_DEVICE void AddPosition(const SegmentSum& args, int64_t position, int64_t column,
                              Four<float>& sum) {
  const int64_t bag = BagOf(args, position);
  const Quad quad = QuadOfRow(bag, column, args.lookup.width);
  Four<float> terms = Widen(args.upstream.type, Fetch(args.upstream, quad));
  if (args.mode == BagMode::kMean) {
    const float size = args.trace.sizes[bag];
    ForEachOfFour([&](int c) { terms[c] /= size; });
  } else if (args.mode == BagMode::kMax) {
    const Fetched winners = FetchWords(args.trace.winners, quad, 0);
    ForEachOfFour([&](int c) { terms[c] = winners[c] == position ? terms[c] : 0.0F; });
  }
  const float weight = LoadWeight(args.sample_weights, position);
  ForEachOfFour([&](int c) { sum[c] = Fma(terms[c], weight, sum[c]); });
}

// The threads of a row's first sorted position sum all of that row's.
__global__ void __launch_bounds__(kBlockThreads, 8) SumSegments(const SegmentSum args) {
  const Lookup& lookup = args.lookup;
  QuadLoop(lookup.count, lookup.width, [&](int64_t begin, int64_t column) {
    int64_t position = args.order[begin];
    const int64_t row = lookup.rows[position];
    if (row == lookup.padding_row || (begin > 0 && SortedRow(args, begin - 1) == row)) return;
    Four<float> sum = {};
    int64_t end = begin;
    for (bool more = true; more;) {
      // The next position is asked for first, so that it arrives during this one's work.
      const bool is_last = ++end == lookup.count;
      const int64_t next = is_last ? position : args.order[end];
      more = !is_last && lookup.rows[next] == row;
      AddPosition(args, position, column, sum);
      position = next;
    }
    if (args.divide_by_frequency) {
      ForEachOfFour([&](int c) { sum[c] /= static_cast<float>(end - begin); });
    }
    const int64_t out_row = args.slots != nullptr ? args.slots[begin] : RowInTable(lookup, row);
    StoreQuad(args.out, QuadOfRow(out_row, column, lookup.width), sum);
  });
}

__global__ void __launch_bounds__(kBlockThreads, 4) DotRows(const LookupDots args) {
  const Lookup& lookup = args.lookup;
  WarpLoop(lookup.count, [&](int64_t i) {
    const int64_t row = lookup.rows[i];
    const int64_t upstream_start = args.bag_of[i] * lookup.width;
    const int64_t width = row == lookup.padding_row ? 0 : lookup.width;
    WarpPairTree tree;
    for (int64_t first = 0; first < width; first += kTile) {
      const Tile<> tile(RowInTable(lookup, row) * width + first, width - first);
      Tile<>::Values values;
      Tile<>::Values upstream;
      tile.Load(TableOf(lookup, row), values);
      tile.MovedTo(upstream_start + first).Load(args.upstream, upstream);
      tree.Add(tile.Sum([&](int n) { return values[n] * upstream[n]; }));
    }
    const float dot = tree.Total();
    if (Lane() == 0) Store(args.out, i, dot);
  });
}

}  // namespace

cudaError_t Launch(const Gather& args, const LaunchContext& context) {
  const Grid grid = ThreadForEachQuad(args.lookup.count, ShiftedWidth(args.lookup.width), context);
  return Start(GatherRows, grid, context, args);
}

cudaError_t Launch(const Bag& args, const LaunchContext& context) {
  return Start(args.lookup.tables.count > 0 ? ReduceBags<true> : ReduceBags<false>,
               ThreadForEachQuad(args.bags, BagColumns(args), context), context, args);
}

cudaError_t Launch(const SegmentSum& args, const LaunchContext& context) {
  const Grid grid = ThreadForEachQuad(args.lookup.count, args.lookup.width, context);
  return Start(SumSegments, grid, context, args);
}

cudaError_t Launch(const LookupDots& args, const LaunchContext& context) {
  return Start(DotRows, WarpForEach(args.lookup.count, context), context, args);
}

}  // namespace lossd::kernels::cuda
