// Cases for the primitives that are not losses.

#include <algorithm>
#include <numeric>

#include "kernels/math/lane.h"
#include "tests/kernels/suites.h"

namespace lossd::kernels {
namespace {

using Promise = Case::Promise;

// In a third of the cases, replaces a few values with `wrong` ones. Results that may then be bad
// promise nothing.
Promise Spoil(Case& c, std::vector<int64_t>& values, std::initializer_list<int64_t> wrong) {
  if (values.empty() || !c.OneIn(3)) return Promise::kBits;
  for (const int64_t i : c.ValuesBelow(std::ssize(values), 3)) values[i] = c.OneOf(wrong);
  return Promise::kNothing;
}

void Fills(Case& c) {
  const int64_t count = c.Size(kMost);
  const auto pattern = static_cast<uint64_t>(c.Below(INT64_MAX));
  c.Run(Fill{c.Space<uint8_t>(count), count, 1, pattern});
  c.Run(Fill{c.Space<uint16_t>(count), count, 2, pattern});
  c.Run(Fill{c.Space<uint32_t>(count), count, 4, pattern});
  c.Run(Fill{c.Space<uint64_t>(count), count, 8, pattern});
}

void Samples(Case& c) {
  const int64_t count = c.Size(kMost);
  c.Run(Generate{c.Out(count), count, static_cast<Distribution>(c.Below(3)),
                 static_cast<uint64_t>(c.Below(INT64_MAX)), c.OneOf({0.0F, -3.0F}),
                 c.OneOf({1.0F, 1e-40F, 3e4F})});
}

void IndexChecks(Case& c) {
  const int64_t count = c.Size(kMost);
  const int64_t bound = c.OneOf<int64_t>({2, 100, 60'000, int64_t{1} << 40});
  std::vector<int64_t> values = c.ValuesBelow(bound, count);
  const Promise promise = Spoil(c, values, {-1, kIgnored, bound, INT64_MAX});
  c.Run(WidenIndices{c.Indices(values), count, bound - 1, c.OneIn(2), kIgnored,
                     c.Space<int64_t>(count, promise), c.Int64s({kNoneBad})});
}

void Offsets(Case& c) {
  const int64_t bags = c.Size(kMost);
  std::vector<int64_t> offsets = c.ValuesBelow(5, bags + 1);
  std::exclusive_scan(offsets.begin(), offsets.end(), offsets.begin(), int64_t{0});
  const int64_t total = offsets.back();
  if (c.OneIn(2)) offsets.pop_back();
  const Promise promise = Spoil(c, offsets, {-1, 0, 1, total, total + 1});
  c.Run(OffsetsToBounds{c.Indices(offsets), std::ssize(offsets), bags, total,
                        c.Space<int64_t>(bags + 1, promise), c.Int64s({kNoneBad})});
}

// Whatever the checks find, later kernels get indices and bounds that they can use.
void FailedChecks(Case& c) {
  const int64_t count = c.Size(kMost);
  const int64_t shift = c.OneOf<int64_t>({0, -4096, int64_t{1} << 40});
  std::vector<int64_t> values = c.ValuesBelow(100, count);
  const bool may_be_bad = Spoil(c, values, {-1, 100, INT64_MIN, INT64_MAX}) == Promise::kNothing;
  const WidenIndices widen = {.in = c.Indices(values),
                              .count = count,
                              .highest = 99,
                              .out = c.Space<int64_t>(count),
                              .first_bad = may_be_bad ? c.Int64s({kNoneBad}) : nullptr,
                              .shift = shift};
  c.Run(widen);
  for (int64_t& value : values) value = value >= 0 && value < 100 ? value + shift : 0;
  c.Expect(c.Read(widen.out, count) == values, "good indices are shifted, and bad ones are 0");

  const int64_t bags = 1 + c.Size(kMost);
  std::vector<int64_t> bounds = c.ValuesBelow(1000, bags + 1);
  const int64_t first_bad = c.OneOf<int64_t>({kNoneBad, 0, bags});
  const ResetBounds reset = {c.Int64s({first_bad}), bags, 77, c.Int64s(bounds)};
  c.Run(reset);
  if (first_bad != kNoneBad) {
    bounds.assign(bags, 0);
    bounds.push_back(reset.total);
  }
  c.Expect(c.Read(reset.bounds, bags + 1) == bounds, "only bad bounds become one bag");
}

void Scans(Case& c) {
  const int64_t count = c.Size(kMost);
  std::vector<int64_t> lengths = c.ValuesBelow(c.OneOf<int64_t>({2, 100, int64_t{1} << 40}), count);
  const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  const int64_t limit = c.OneOf({total, total, total + 1, total / 2, INT64_MAX});
  Promise promise = Spoil(c, lengths, {-1, INT64_MIN, INT64_MAX, INT64_MAX / 2});
  if (limit < total) promise = Promise::kNothing;
  c.Run(Scan{c.Indices(lengths), count, limit, c.OneIn(2), c.Space<int64_t>(count + 1, promise),
             c.Int64s({kNoneBad})});
}

int64_t* Sorted(Case& c, const int64_t* rows, int64_t count, int64_t row_count) {
  const SortByRow sort = {rows, count, row_count, c.Space<int64_t>(count),
                          c.Space<int64_t>(count, Promise::kNothing)};
  c.Run(sort);
  return sort.order;
}

void Sorts(Case& c) {
  const int64_t count = c.Size(kMost);
  const int64_t row_count = c.OneOf<int64_t>({1, 3, 256, 257, 70'000, int64_t{1} << 34});
  Sorted(c, c.Int64s(c.ValuesBelow(row_count, count)), count, row_count);
}

// Some rows are too long to share 64 bits with a position, and some counts take a GPU's warp
// several turns to sum.
void WideSorts(Case& c) {
  const int64_t count = c.OneOf({300, 4096, 4097, 530'000});
  const int64_t row_count = int64_t{1} << (count > kMost ? 9 : c.OneOf({51, 52, 62}));
  Sorted(c, c.Int64s(c.ValuesBelow(row_count, count)), count, row_count);
}

void Sums(Case& c) {
  const int64_t count = c.Size(kMost);
  const int64_t tiles = CeilDiv(count, kTile);
  const TargetWeights weights = {c.Int64s(c.Labels(9, count)), count, kIgnored,
                                 c.OneIn(4) ? FloatsIn{} : c.Floats(9),
                                 c.Space<float>(count, Promise::kBitsButOfNans)};
  const SumTiles tile_sums = {{weights.out}, count, c.Space<float>(tiles, Promise::kBitsButOfNans)};
  const SumTree sum = {tile_sums.tile_sums, tiles, c.Space<float>(1)};
  for (const Kernel& kernel : {Kernel(weights), Kernel(tile_sums), Kernel(sum)}) c.Run(kernel);
  c.Run(Average{c.Floats(1), sum.out, c.Space<float>(1)});
}

void LongTrees(Case& c) {
  const int64_t tiles = c.Size(kMost);
  // Generated, since a drawn special value could be -0, which no tile sum is.
  auto* const sums = c.Space<float>(tiles);
  c.Run(Generate{{sums}, tiles, Distribution::kNormal, static_cast<uint64_t>(c.Below(1000))});
  c.Run(SumTree{sums, tiles, c.Space<float>(1)});
}

Matrix AnyMatrix(Case& c, int64_t rows, int64_t columns, double range) {
  if (c.OneIn(12)) return {c.Floats(1), 0, 0};
  const FloatsIn values = c.Floats(rows * columns, -range, range);
  return c.OneIn(2) ? Matrix{values, columns, 1} : Matrix{values, 1, rows};
}

void RunProduct(Case& c, int64_t rows, int64_t columns, int64_t depth) {
  const double range = c.OneIn(6) ? 1e-24 : 4;  // The first makes chains underflow to -0.
  Product args = {AnyMatrix(c, rows, depth, range), AnyMatrix(c, depth, columns, range), rows,
                  columns, depth};
  if (c.OneIn(2)) {
    args.bias_stride = c.OneIn(4) ? 0 : 1;
    args.bias = c.Floats(args.bias_stride == 0 ? 1 : columns);
  }
  args.out = c.Out(rows * columns);
  if (depth <= kSegment && c.OneIn(3)) {
    float* const carried = c.Floats32(rows * columns);
    args.carried = carried;
    if (c.OneIn(2)) args.out = {carried};
  }
  c.Run(args);
}

void Products(Case& c) {
  int64_t sizes[3] = {c.Size(20'000)};
  sizes[1] = c.Size(kMost / (sizes[0] + 1));
  sizes[2] = c.Size(kMost / std::max({sizes[0], sizes[1], sizes[0] * sizes[1] / 32, int64_t{8}}));
  std::rotate(sizes, sizes + c.Below(3), sizes + 3);
  RunProduct(c, sizes[0], sizes[1], sizes[2]);
}

void LargeProducts(Case& c) {
  const int64_t rows = c.OneOf({33, 65, 128, 131});
  const int64_t columns = c.OneOf({66, 256, 260});
  RunProduct(c, rows, columns, c.OneOf({17, 1024, 1025, 2064}));
}

// Of whole quads, which a GPU fetches without tests of their edges.
void AlignedProducts(Case& c) {
  const int64_t rows = c.OneOf({4, 68, 132});
  const int64_t columns = c.OneOf({36, 128});
  RunProduct(c, rows, columns, c.OneOf({4, 20, 64, 1028}));
}

// A table that may lie far into a larger one.
struct Table {
  Table(Case& c, int64_t width, int64_t count)
      : rows(1 + c.Size(kMost / (width + 1))), first_row(c.OneIn(4) ? (int64_t{1} << 33) + 1 : 0) {
    std::vector<int64_t> indices = c.ValuesBelow(rows, count);
    for (int64_t& index : indices) index += first_row;
    lookup = {c.Floats(rows * width), width, c.Int64s(indices), count,
              c.OneIn(3) ? first_row + c.Below(rows) : -1};
    lookup.table.data = Before(lookup.table.data, lookup.table.type, first_row * width);
  }

  void RunGradient(Case& c, SegmentSum sum) const {
    sum.lookup = lookup;
    sum.order = Sorted(c, lookup.rows, lookup.count, first_row + rows);
    sum.divide_by_frequency = c.OneIn(3);
    sum.out = c.Out(rows * lookup.width);
    sum.out.data = Before(sum.out.data, sum.out.type, first_row * lookup.width);
    c.Run(sum);
  }

  int64_t rows;
  int64_t first_row;
  Lookup lookup;
};

void Gathers(Case& c) {
  const int64_t width = c.Size(kMost);
  const int64_t count = c.Size(kMost / (width + 8) + 1);
  const Table table(c, width, count);
  c.Run(Gather{table.lookup, c.Out(count * width)});
  table.RunGradient(c, {.upstream = c.Floats(count * width)});
}

void Bags(Case& c) {
  const int64_t width = c.Size(kMost / 8);
  const int64_t bags = c.Size(kMost / (width + 32) / 2);
  const int64_t longest = c.Size(kMost / (width + 32) / std::max<int64_t>(bags, 1));
  std::vector<int64_t> bounds = c.ValuesBelow(longest + 1, bags + 1);
  std::exclusive_scan(bounds.begin(), bounds.end(), bounds.begin(), int64_t{0});
  const bool ragged = !c.OneIn(4);
  const int64_t count = ragged ? bounds.back() : bags * longest;
  const Table table(c, width, count);
  Bag bag = {table.lookup, bags, ragged ? c.Int64s(bounds) : nullptr, longest,
             c.OneOf({BagMode::kSum, BagMode::kSum, BagMode::kMean, BagMode::kMax})};
  if (bag.mode == BagMode::kSum && c.OneIn(2)) bag.sample_weights = c.Floats(count);
  bag.out = c.Out(bags * width);
  if (c.OneIn(4)) return c.Run(bag);

  bag.trace = {c.Space<int64_t>(count), c.Space<float>(bags)};
  // An empty bag's are never read.
  if (bag.mode == BagMode::kMax)
    bag.trace.winners = c.Space<uint32_t>(bags * width, Promise::kNothing);
  c.Run(bag);
  const FloatsIn upstream = c.Floats(bags * width);
  table.RunGradient(c, {.upstream = upstream,
                        .mode = bag.mode,
                        .sample_weights = bag.sample_weights,
                        .trace = bag.trace});
  c.Run(LookupDots{table.lookup, bag.trace.bag_of, upstream, c.Out(count)});
}

}  // namespace

std::vector<Suite> BasicSuites() {
  return {
      {"fills", Fills, 60, 0x60a61879ddaf15ab},
      {"samples", Samples, 60, 0x76dd558b0aacd1fd},
      {"index_checks", IndexChecks, 120, 0x185f982909c7d392},
      {"offsets", Offsets, 120, 0xed13dfc0e975651e},
      {"failed_checks", FailedChecks, 90, 0x80d4511b62adcf58},
      {"scans", Scans, 150, 0xe8bcc497bd71beb8},
      {"sorts", Sorts, 90, 0xb0e8ceeeee6c713a},
      {"wide_sorts", WideSorts, 12, 0xe3789a741feca42c},
      {"sums", Sums, 90, 0x980aa60b7d1e5484},
      {"long_trees", LongTrees, 90, 0x23928d88f56bec52},
      {"products", Products, 240, 0x412f2fadeb4f40f4},
      {"large_products", LargeProducts, 45, 0xcf83133d0a527d0a},
      {"aligned_products", AlignedProducts, 80, 0x1b51a8c1418043ac},
      {"gathers", Gathers, 180, 0x13bd1077adf4fdb0},
      {"bags", Bags, 300, 0x0441db9ed4f6eb91},
  };
}

}  // namespace lossd::kernels
