// Cases for the primitives that sum gradients and apply them.

#include <algorithm>
#include <set>

#include "kernels/math/lane.h"
#include "tests/kernels/suites.h"

namespace lossd::kernels {
namespace {

using Promise = Case::Promise;

// Some of the rows below `bound`, each once and in order.
std::vector<int64_t> SomeRows(Case& c, int64_t bound) {
  const std::vector<int64_t> drawn = c.ValuesBelow(bound, c.Below(bound + 1));
  const std::set<int64_t> rows(drawn.begin(), drawn.end());
  return {rows.begin(), rows.end()};
}

void SparseGradients(Case& c) {
  const int64_t width = c.Size(kMost / 8);
  const int64_t count = c.Size(kMost / (width + 8));
  const int64_t bound = c.OneOf<int64_t>({1, 7, 3000, int64_t{1} << 34});
  const Lookup lookup = {
      {}, width, c.Int64s(c.ValuesBelow(bound, count)), count, c.OneIn(2) ? c.Below(bound) : -1};
  const SortByRow sort = {lookup.rows, count, bound, c.Space<int64_t>(count),
                          c.Space<int64_t>(count, Promise::kNothing)};
  const int64_t most = std::min(count, bound);
  const DistinctRows distinct = {lookup, sort.order, c.Space<int64_t>(count + 1),
                                 c.Space<int64_t>(most), c.Space<int64_t>(1)};
  const SegmentSum sum = {.lookup = lookup,
                          .order = sort.order,
                          .upstream = c.Floats(count * width),
                          .out = {c.Space<float>(most * width)},
                          .slots = distinct.slots};
  const SumTiles squares = {{sum.out.data},
                            most * width,
                            c.Space<float>(CeilDiv(most * width, kTile), Promise::kBitsButOfNans),
                            /*squares=*/true};
  for (const Kernel& kernel : {Kernel(sort), Kernel(distinct), Kernel(sum), Kernel(squares)})
    c.Run(kernel);
}

void RowSums(Case& c) {
  const int64_t width = c.Size(kMost / 4);
  const int64_t out_count = 1 + c.Size(kMost / (width + 8));
  AddRows args = {.count = out_count, .width = width, .out = c.Floats32(out_count * width)};
  if (!c.OneIn(3)) {
    std::vector<int64_t> rows = SomeRows(c, out_count);
    if (c.OneIn(2)) {
      const auto spread = [](int64_t row) { return (int64_t{1} << 33) + row * row; };
      std::vector<int64_t> out_rows(out_count);
      for (int64_t i = 0; i < out_count; ++i) out_rows[i] = spread(i);
      std::ranges::transform(rows, rows.begin(), spread);
      args.out_rows = c.Int64s(out_rows);
      args.out_count = out_count;
    }
    args.rows = c.Int64s(rows);
    args.count = std::ssize(rows);
  }
  args.in = c.Floats32(args.count * width);
  c.Run(args);
}

UpdateRates AnyRates(Case& c) {
  return {.scale = c.OneOf({1.0F, -0.37F, 1e-22F}),
          .weight_decay = c.OneOf({0.0F, 0.01F}),
          .kept = 0.999F,
          .rate = c.OneOf({1e-4F, 0.3F}),
          .epsilon = c.OneOf({0.0F, 1e-8F}),
          .first_decay = 0.9F,
          .first_share = c.OneOf({1.0F, 0.1F}),
          .second_decay = 0.999F,
          .second_share = 0.001F,
          .second_correction = 0.3F,
          .nesterov = c.OneIn(2)};
}

void Updates(Case& c) {
  const int64_t width = c.Size(kMost / 4);
  const int64_t rows = 1 + c.Size(kMost / 2 / (width + 8));
  const int64_t first_row = c.OneIn(4) ? (int64_t{1} << 33) + 1 : 0;
  const auto state = [&](int64_t each, double lowest) {
    return Before(c.Floats32(rows * each, lowest), DType::kFloat32, first_row * each);
  };
  Update args = {static_cast<UpdateRule>(c.Below(4)), AnyRates(c)};
  args.count = rows;
  args.width = width;
  if (first_row > 0 || c.OneIn(2)) {
    std::vector<int64_t> touched = SomeRows(c, rows);
    for (int64_t& row : touched) row += first_row;
    args.rows = c.Int64s(touched);
    args.count = std::ssize(touched);
  }
  args.weights = c.Out(rows * width);
  c.Run(Generate{args.weights, rows * width, Distribution::kNormal});
  args.weights.data = Before(args.weights.data, args.weights.type, first_row * width);
  if (args.weights.type != DType::kFloat32) args.master = state(width, -4);
  if (args.rule == UpdateRule::kAdamW || (args.rule == UpdateRule::kSgd && c.OneIn(2)))
    args.first = state(width, -4);
  if (args.rule != UpdateRule::kSgd)
    args.second = state(args.rule == UpdateRule::kRowwiseAdagrad ? 1 : width, 0);
  // The first finds masters that disagree with the weights, and the second, ones that agree.
  for (int step = 0; step < 2; ++step) {
    args.gradient = c.Floats32(args.count * width);
    c.Run(args);
  }
}

}  // namespace

std::vector<Suite> TrainingSuites() {
  return {
      {"sparse_gradients", SparseGradients, 120, 0x66d617c758bb7497},
      {"row_sums", RowSums, 120, 0x4eac4a3acd91ea1f},
      {"updates", Updates, 300, 0xf9c11482b9de8594},
  };
}

}  // namespace lossd::kernels
