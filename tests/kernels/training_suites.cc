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
  for (const Kernel& kernel : {Kernel(sort), Kernel(distinct), Kernel(sum)}) c.Run(kernel);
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

// Each part has a twin that is updated alone.
void UpdateLists(Case& c) {
  UpdateList list = {.part_count = 1 + c.Below(5), .rule = static_cast<UpdateRule>(c.Below(5))};
  list.width = c.Size(kMost / 64);
  std::vector<UpdateList::Part> parts;
  std::vector<SumEach::Array> arrays;
  std::vector<Update> twins;
  const int64_t rows = 1 + c.Size(kMost / 32 / (list.width + 1));
  const int64_t size = rows * list.width;
  for (int64_t part = 0; part < list.part_count; ++part) {
    const std::vector<int64_t> touched = SomeRows(c, rows);
    Update args = {list.rule, AnyRates(c)};
    args.rows = c.Int64s(touched);
    args.count = std::ssize(touched);
    args.width = list.width;
    args.gradient = c.Floats32(args.count * list.width);
    const auto with_state = [&](Update update) {
      update.weights = {c.Copy(std::vector(size, 0.5F))};
      if (list.rule == UpdateRule::kAdamW) update.first = c.Copy(std::vector(size, 0.0F));
      if (list.rule != UpdateRule::kSgd) update.second = c.Copy(std::vector(rows + size, 0.1F));
      return update;
    };
    c.Run(twins.emplace_back(with_state(args)));
    if (!c.OneIn(3)) args.squares = c.Space<float>(args.count);
    if (args.squares != nullptr) arrays.push_back({args.squares, args.count});
    parts.push_back({list.count, with_state(args)});
    list.count += args.count;
  }
  list.parts = c.Copy(parts, Promise::kNothing);
  list.has_squares = !arrays.empty();
  c.Run(list);
  c.Run(SumEach{c.Copy(arrays, Promise::kNothing), std::ssize(arrays),
                c.Space<int64_t>(std::ssize(arrays))});
  const auto bits = [&](const Update& update) {
    return c.Read(static_cast<const uint32_t*>(update.weights.data), size);
  };
  for (int64_t part = 0; part < list.part_count; ++part)
    c.Expect(bits(parts[part].update) == bits(twins[part]), "a part is updated as it is alone");
}

// The squares that an update leaves, and their sum, have the bits of the primitives for those
// alone.
void Norms(Case& c) {
  const int64_t width = c.Size(kMost / 4);
  const int64_t rows = c.Size(kMost / (width + 8));
  const Update measure = {.rule = UpdateRule::kNone,
                          .gradient = c.Floats32(rows * width),
                          .count = rows,
                          .width = width,
                          .squares = c.Space<float>(rows)};
  const SumEach sum = {c.Copy<SumEach::Array>({{measure.squares, rows}}, Promise::kNothing), 1,
                       c.Space<int64_t>(1)};
  const RowLoss lengths = {.formula = RowFormula::kSquaredLength,
                           .inputs = {{measure.gradient}},
                           .rows = rows,
                           .width = width,
                           .losses = c.Space<float>(rows)};
  const int64_t tiles = CeilDiv(rows, kTile);
  const SumTiles first = {{lengths.losses}, rows, c.Space<float>(tiles, Promise::kBitsButOfNans)};
  const SumTree second = {first.tile_sums, tiles, c.Space<float>(1)};
  for (const Kernel& kernel : std::vector<Kernel>{measure, sum, lengths, first, second})
    c.Run(kernel);
  c.Expect(c.Read(sum.out, 1)[0] == ToBits(c.Read(second.out, 1)[0]), "both ways give one norm");
}

// A look-up of several tables, from its keys to its gradient.
void TableLists(Case& c) {
  const int64_t width = c.Size(260);
  const int64_t tables = 1 + c.Below(6);
  const int64_t each = c.Size(kMost / 64 / (width + 8));
  const int64_t spoiled = c.OneIn(4) ? c.Below(tables) : -1;
  std::vector<TableEntry> entries;
  std::vector<int64_t> indices;
  std::vector<int64_t> bounds = {0};
  std::vector<int64_t> bad = {kNoneBad, kNoneBad};
  for (int64_t table = 0; table < tables; ++table) {
    const int64_t rows = 1 + c.Below(64);
    entries.push_back({c.Floats32(rows * width), rows, c.OneIn(2) ? c.Below(rows) : -1});
    for (int64_t bag = 0; bag < each; ++bag) {
      std::ranges::copy(c.ValuesBelow(rows, c.Below(7)), std::back_inserter(indices));
      bounds.push_back(std::ssize(indices));
    }
    if (table != spoiled || bounds.back() == bounds[table * each]) continue;
    indices.back() = c.OneIn(2) ? rows : -1;
    bad = {bounds.back() - 1, table};
  }
  entries.emplace_back();
  const int64_t count = std::ssize(indices);
  int64_t* const found = c.Int64s({kNoneBad, kNoneBad});
  const KeyIndices keys = {.in = c.Indices(indices),
                           .count = count,
                           .tables = {c.Copy(entries, Promise::kNothing), tables, 6},
                           .bounds = c.Int64s(bounds),
                           .step = each,
                           .out = c.Space<int64_t>(count),
                           .first_bad = found,
                           .first_bad_table = found + 1};
  const Bag bag = {.lookup = {{}, width, keys.out, count, tables << 6, keys.tables},
                   .bags = tables * each,
                   .bounds = keys.bounds,
                   .mode = c.OneOf({BagMode::kSum, BagMode::kMean}),
                   .out = c.Out(tables * each * width),
                   .trace = {c.Space<int64_t>(count), c.Space<float>(tables * each)},
                   .interleaves = c.OneIn(2)};
  const SortByRow sort = {keys.out, count, (tables << 6) + 1, c.Space<int64_t>(count),
                          c.Space<int64_t>(count, Promise::kNothing)};
  const DistinctRows distinct = {bag.lookup, sort.order, c.Space<int64_t>(count + 1),
                                 c.Space<int64_t>(count), c.Space<int64_t>(1)};
  const CountBelow below = {
      bag.lookup, sort.order, distinct.slots, 0, c.Space<int64_t>(2 * tables + 2), tables + 1, 64};
  const SegmentSum sum = {.lookup = bag.lookup,
                          .order = sort.order,
                          .upstream = c.Floats(bag.bags * width),
                          .mode = bag.mode,
                          .trace = bag.trace,
                          .out = {c.Space<float>(count * width)},
                          .slots = distinct.slots};
  const LookupDots dots = {bag.lookup, bag.trace.bag_of, sum.upstream, c.Out(count)};
  for (const Kernel& kernel : std::vector<Kernel>{keys, bag, sort, distinct, below, sum, dots})
    c.Run(kernel);
  c.Expect(c.Read(found, 2) == bad, "a bad index is found, with its table");
}

// Each primitive gives the same from a gradient's terms as from their sums.
void UnsummedGradients(Case& c) {
  const int64_t width = c.Size(kMost / 32);
  const int64_t count = c.Size(kMost / 8 / (width + 8));
  const int64_t rows = c.OneOf<int64_t>({1, 7, 1 + count});
  const int64_t bags = 1 + c.Below(count + 1);
  const Lookup lookup = {
      {}, width, c.Int64s(c.ValuesBelow(rows, count)), count, c.OneIn(2) ? c.Below(rows) : -1};
  const SortByRow sort = {lookup.rows, count, rows, c.Space<int64_t>(count),
                          c.Space<int64_t>(count, Promise::kNothing)};
  const DistinctRows distinct = {lookup, sort.order, c.Space<int64_t>(count + 1),
                                 c.Space<int64_t>(rows), c.Space<int64_t>(1)};
  const float* const upstream = c.Floats32(bags * width);
  auto* const sums = c.Space<float>(rows * width);
  SegmentSum sum = {.lookup = lookup,
                    .order = sort.order,
                    .upstream = {upstream},
                    .mode = c.OneOf({BagMode::kSum, BagMode::kSum, BagMode::kMean}),
                    .trace = {c.Int64s(c.ValuesBelow(bags, count)), c.Floats32(bags, 1, 9)},
                    .divide_by_frequency = c.OneIn(3),
                    .out = {sums},
                    .slots = distinct.slots};
  const bool is_mean = sum.mode == BagMode::kMean;
  if (!is_mean && c.OneIn(2)) sum.sample_weights = c.Floats(count);
  const ListTerms list = {
      sum, c.Space<int64_t>(2 * rows), c.Space<int64_t>(count),
      is_mean || sum.sample_weights.data != nullptr ? c.Space<float>(count) : nullptr};
  for (const Kernel& kernel : std::vector<Kernel>{sort, distinct, sum, list}) c.Run(kernel);

  const int64_t found = c.Read(distinct.found, 1)[0];
  const RowTerms terms = {list.bounds, list.places, list.factors, is_mean, sum.divide_by_frequency};
  const UpdateRule rule = c.OneOf({UpdateRule::kSgd, UpdateRule::kRowwiseAdagrad});
  const UpdateRates rates = AnyRates(c);
  const auto results = [&](const float* values, const RowTerms& of) {
    const int64_t size = rows * width;
    float* const all = c.Copy(std::vector(2 * size + 2 * rows, 0.5F));
    c.Run(AddRows{.in = values,
                  .rows = distinct.rows,
                  .count = found,
                  .width = width,
                  .out = all,
                  .terms = of});
    c.Run(Update{.rule = rule,
                 .rates = rates,
                 .gradient = values,
                 .rows = distinct.rows,
                 .count = found,
                 .width = width,
                 .weights = {all + size},
                 .second = rule == UpdateRule::kSgd ? nullptr : all + 2 * size,
                 .squares = all + 2 * size + rows,
                 .terms = of});
    return c.Read(reinterpret_cast<const uint32_t*>(all), 2 * size + 2 * rows);
  };
  const std::vector<uint32_t> from_sums = results(sums, {});
  c.Expect(results(upstream, terms) == from_sums, "terms give what their sums do");
}

}  // namespace

std::vector<Suite> TrainingSuites() {
  return {
      {"sparse_gradients", SparseGradients, 120, 0x5127ce384ac9c46e},
      {"row_sums", RowSums, 120, 0x4eac4a3acd91ea1f},
      {"updates", Updates, 300, 0xf9c11482b9de8594},
      {"update_lists", UpdateLists, 90, 0x3187772554941e2f},
      {"unsummed_gradients", UnsummedGradients, 120, 0x3a2d11b16d3a8a76},
      {"norms", Norms, 60, 0xd2e077340f12d872},
      {"table_lists", TableLists, 90, 0x6ab4cb2ede07a7f0},
  };
}

}  // namespace lossd::kernels
