// Cases for the primitives that work on a range of a tensor's rows.

#include <algorithm>
#include <numeric>
#include <set>

#include "tests/kernels/suites.h"

namespace lossd::kernels {
namespace {

using Promise = Case::Promise;

void LaterSamples(Case& c) {
  const int64_t skipped = kTile * c.Below(4);
  const int64_t count = c.Size(kMost / 4);
  auto* const whole = c.Space<float>(skipped + count);
  auto* const part = c.Space<float>(count);
  Generate args = {.out = {whole},
                   .count = skipped + count,
                   .distribution = c.OneOf({Distribution::kUniform, Distribution::kNormal}),
                   .seed = static_cast<uint64_t>(c.Below(INT64_MAX)),
                   .first = c.OneOf<int64_t>({0, (int64_t{1} << 32) - kTile, int64_t{1} << 40})};
  c.Run(args);
  args.out = {part};
  args.count = count;
  args.first += skipped;
  c.Run(args);
  c.Expect(c.Read(part, count) == c.Read(whole + skipped, count), "a part has the whole's samples");
}

void CopiedRows(Case& c) {
  const int64_t width = c.Size(kMost);
  const int64_t rows = c.Size(kMost / (width + 8) + 1);
  const int64_t in_stride = c.OneIn(8) ? 0 : width + c.OneOf({0, 1, 4});
  const int64_t out_stride = width + c.OneOf({0, 3, 8});
  const auto extent = [&](int64_t stride) { return rows == 0 ? 0 : (rows - 1) * stride + width; };
  std::vector<int64_t> reversed(rows);
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  c.Run(CopyRows{.in = c.Floats(extent(in_stride)),
                 .in_stride = in_stride,
                 .rows = rows,
                 .width = width,
                 .out = c.Out(extent(out_stride)),
                 .out_stride = out_stride,
                 .in_rows = c.OneIn(2) ? nullptr : c.Int64s(c.ValuesBelow(rows, rows)),
                 .out_rows = c.OneIn(2) ? nullptr : c.Int64s(reversed)});
}

void SquaredLengths(Case& c) {
  const int64_t width = c.Size(kMost);
  const int64_t rows = c.Size(kMost / (width + 64) + 1);
  RowLoss args = {.formula = RowFormula::kSquaredLength,
                  .inputs = {c.Floats(rows * width)},
                  .rows = rows,
                  .width = width,
                  .losses = c.Space<float>(rows)};
  c.Run(args);
  const auto* const lengths = reinterpret_cast<const uint32_t*>(args.losses);
  args.formula = RowFormula::kSquaredDistance;
  args.inputs[1] = {c.Copy(std::vector<float>(rows * width))};
  args.losses = c.Space<float>(rows);
  c.Run(args);
  c.Expect(c.Read(lengths, rows) == c.Read(reinterpret_cast<const uint32_t*>(args.losses), rows),
           "a length is the distance from zero");
}

// A look-up, sorted, with its distinct rows.
struct SortedLookup {
  SortedLookup(Case& c, int64_t width, int64_t count)
      : bound(c.OneOf<int64_t>({1, 7, 300})), rows(c.ValuesBelow(bound, count)) {
    const Lookup lookup = {{}, width, c.Int64s(rows), count, c.OneIn(2) ? c.Below(bound) : -1};
    const SortByRow sort = {lookup.rows, count, bound, c.Space<int64_t>(count),
                            c.Space<int64_t>(count, Promise::kNothing)};
    distinct = {lookup, sort.order, c.Space<int64_t>(count + 1), c.Space<int64_t>(bound),
                c.Space<int64_t>(1)};
    c.Run(sort);
    c.Run(distinct);
    std::set<int64_t> seen(rows.begin(), rows.end());
    seen.erase(lookup.padding_row);
    kept.assign(seen.begin(), seen.end());
  }

  int64_t PositionsBelow(int64_t row) const {
    return std::ranges::count_if(rows, [&](int64_t other) { return other < row; });
  }
  int64_t PlaceOf(int64_t row) const { return std::ranges::lower_bound(kept, row) - kept.begin(); }

  int64_t bound;
  std::vector<int64_t> rows;
  std::vector<int64_t> kept;
  DistinctRows distinct;
};

void NumberedRows(Case& c) {
  const int64_t count = c.Size(kMost / 8);
  const SortedLookup sorted(c, 0, count);
  const DistinctRows& distinct = sorted.distinct;
  const NumberRows number = {distinct.lookup, distinct.order, distinct.slots, sorted.bound,
                             c.Space<int64_t>(count)};
  c.Run(number);
  std::vector<int64_t> places = sorted.rows;
  for (int64_t& row : places)
    row = row == distinct.lookup.padding_row ? number.padding_place : sorted.PlaceOf(row);
  c.Expect(c.Read(number.out, count) == places, "each position has its row's place");

  for (const int64_t row : {int64_t{0}, c.Below(sorted.bound), sorted.bound}) {
    const CountBelow below = {distinct.lookup, distinct.order, distinct.slots, row,
                              c.Space<int64_t>(2)};
    c.Run(below);
    c.Expect(c.Read(below.out, 2) == std::vector{sorted.PositionsBelow(row), sorted.PlaceOf(row)},
             "the counts are of what lies below the row");
  }
}

// A shard sees its own part of the sort, and rows that count from its first.
void GradientsOfShards(Case& c) {
  const int64_t width = c.Size(260);
  const int64_t count = c.Size(kMost / (width + 8));
  const SortedLookup sorted(c, width, count);
  const int64_t bags = 1 + c.Below(count + 1);
  SegmentSum sum = {.lookup = sorted.distinct.lookup,
                    .order = sorted.distinct.order,
                    .upstream = c.Floats(std::max(bags, count) * width),
                    .mode = c.OneOf({BagMode::kSum, BagMode::kSum, BagMode::kMean, BagMode::kMax}),
                    .divide_by_frequency = c.OneIn(3)};
  if (sum.mode == BagMode::kSum && c.OneIn(2)) sum.sample_weights = c.Floats(count);
  if (sum.mode != BagMode::kSum || c.OneIn(2)) {
    const std::vector<int64_t> winners = c.ValuesBelow(count + 1, bags * width);
    sum.trace = {c.Int64s(c.ValuesBelow(bags, count)), c.Floats32(bags, 1, 9),
                 c.Copy(std::vector<uint32_t>(winners.begin(), winners.end()))};
  }
  auto* const whole = c.Space<uint32_t>(sorted.bound * width);
  sum.out = {whole};
  const bool is_sparse = c.OneIn(2);
  if (is_sparse) sum.slots = sorted.distinct.slots;
  c.Run(sum);

  const int64_t first = c.Below(sorted.bound);
  const int64_t end = first + c.Below(sorted.bound - first + 1);
  const auto from_first = [&](std::vector<int64_t> rows) {
    for (int64_t& row : rows) row -= first;
    return rows;
  };
  sum.lookup.rows = c.Int64s(from_first(sorted.rows));
  sum.lookup.padding_row -= first;
  sum.lookup.count = sorted.PositionsBelow(end) - sorted.PositionsBelow(first);
  sum.order += sorted.PositionsBelow(first);
  const int64_t found = sorted.PlaceOf(end) - sorted.PlaceOf(first);
  const DistinctRows distinct = {sum.lookup, sum.order, c.Space<int64_t>(sum.lookup.count + 1),
                                 c.Space<int64_t>(found), c.Space<int64_t>(1)};
  c.Run(distinct);
  const auto kept = sorted.kept.begin() + sorted.PlaceOf(first);
  c.Expect(c.Read(distinct.found, 1)[0] == found &&
               c.Read(distinct.rows, found) == from_first({kept, kept + found}),
           "a shard finds its own rows");

  const int64_t size = (is_sparse ? found : end - first) * width;
  auto* const part = c.Space<uint32_t>(size);
  sum.out = {part};
  if (is_sparse) sum.slots = distinct.slots;
  c.Run(sum);
  const int64_t start = (is_sparse ? sorted.PlaceOf(first) : first) * width;
  c.Expect(c.Read(part, size) == c.Read(whole + start, size), "a shard has the whole's gradient");
}

}  // namespace

std::vector<Suite> ShardSuites() {
  return {
      {"later_samples", LaterSamples, 45, 0x6082ab6f3080619d},
      {"copied_rows", CopiedRows, 120, 0xd14e99091d18a434},
      {"squared_lengths", SquaredLengths, 60, 0x9b85acb4d160a5a3},
      {"numbered_rows", NumberedRows, 60, 0x14b1785a0c1858f6},
      {"gradients_of_shards", GradientsOfShards, 150, 0x8045d3f6cb33ad9d},
  };
}

}  // namespace lossd::kernels
