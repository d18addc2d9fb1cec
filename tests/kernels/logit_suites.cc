// Cases for what a head does before its softmax, or in place of one.

#include <algorithm>
#include <numeric>

#include "kernels/math/lane.h"
#include "tests/kernels/suites.h"

namespace lossd::kernels {
namespace {

void ShapedLogits(Case& c) {
  ShapeLogits args = {.classes = c.Size(kBlock)};
  args.rows = c.Size(kMost / (args.classes + 8));
  const double range = c.OneOf({0.5, 8.0, 300.0});
  args.logits = c.Floats32(args.rows * args.classes, -range, range);
  if (c.OneIn(2)) args.bias = c.Floats(args.classes);
  args.shape = {c.OneOf({1.0F, 0.0625F, 30.0F}), c.OneOf({0.0F, 1.0F, 30.0F})};
  c.Run(args);
}

float* UnitRows(Case& c, FloatsIn rows, int64_t count, int64_t width) {
  auto* const units = c.Space<float>(count * width);
  c.Run(RowLoss{.formula = RowFormula::kUnit,
                .inputs = {rows},
                .rows = count,
                .width = width,
                .gradients = {{units}}});
  return units;
}

void Units(Case& c) {
  const int64_t width = c.Size(kMost / 2);
  const int64_t count = c.Size(kMost / (width + 64));
  const double range = c.OneOf({1e-20, 1.0, 100.0});
  const FloatsIn rows = c.Floats(count * width, -range, range);
  UnitRows(c, rows, count, width);
  float* const gradient = c.Floats32(count * width);
  c.Run(RowLoss{.formula = RowFormula::kThroughUnit,
                .inputs = {{gradient}, rows},
                .rows = count,
                .width = width,
                .gradients = {c.OneIn(2) ? FloatsOut{gradient} : c.Out(count * width)}});
}

void Margins(Case& c) {
  BendTargets args = {
      .rows = c.Size(130), .classes = 1 + c.Size(130), .first_class = c.OneOf({0, 7})};
  args.width = c.OneOf({0, 1, 2, 3, 130});  // The narrow ones give every angle.
  args.logits = c.Floats32(args.rows * args.classes);
  args.targets = c.Int64s(c.ValuesBelow(args.classes + 7, args.rows));
  args.input = UnitRows(c, c.Floats(args.rows * args.width), args.rows, args.width);
  args.weight = UnitRows(c, c.Floats(args.classes * args.width), args.classes, args.width);
  args.margin = {0.8F, 0.6F, 0.386F, c.OneOf({0.0F, 0.35F})};
  args.slopes = c.Space<float>(args.rows);
  c.Run(args);
  args.logits = c.Floats32(args.rows * args.classes);
  args.is_gradient = true;
  c.Run(args);
}

void KeptRows(Case& c) {
  const int64_t count = c.Size(kMost);
  const std::vector<int64_t> targets = c.ValuesBelow(c.OneOf({1, 2, 50}), count);
  std::vector<int64_t> places;
  for (int64_t i = 0; i < count; ++i) {
    if (targets[i] != 0) places.push_back(i);
  }
  const ListKept list = {
      .counted = {c.Int64s(targets), count, 0, c.Space<int64_t>(CeilDiv(count, kSegment))},
      .targets = c.Space<int64_t>(std::ssize(places)),
      .places = c.Space<int64_t>(std::ssize(places))};
  c.Run(list.counted);
  c.Run(list);
  c.Expect(c.Read(list.places, std::ssize(places)) == places, "the kept rows are listed in order");
}

std::vector<int64_t> LargestFirst(const std::vector<float>& logits, int64_t k) {
  std::vector<int64_t> classes(logits.size());
  std::iota(classes.begin(), classes.end(), 0);
  std::ranges::stable_sort(classes, [&](int64_t a, int64_t b) {
    return IsNumber(logits[b]) && !(logits[a] <= logits[b]);
  });
  classes.resize(k);
  return classes;
}

void LargestLogits(Case& c) {
  const int64_t width = 1 + c.Size(kBlock - 1);
  const int64_t blocks = c.OneOf({1, 2, 4});
  SortLargest sort = {.parts = c.OneOf<int64_t>({1, blocks}),
                      .rows = c.Size(kMost / 16 / (width + 64) + 1)};
  sort.k = 1 + c.Size(std::min<int64_t>(blocks * width - 1, 300));
  const int64_t keys = sort.rows * sort.k;
  sort.heaps = c.Copy(std::vector<uint64_t>(sort.parts * keys));
  sort.values = c.Space<float>(keys);
  sort.classes = c.Space<int64_t>(keys);
  const double highest = c.OneOf({4.0, -3.99999});  // The second gives ties.
  std::vector<std::vector<float>> rows(sort.rows);
  for (int64_t block = 0; block < blocks; ++block) {
    const float* const logits = c.Floats32(sort.rows * width, -4, highest);
    c.Run(KeepLargest{logits, sort.rows, width, block * width, sort.k,
                      sort.heaps + block % sort.parts * keys});
    for (int64_t row = 0; row < sort.rows; ++row)
      std::ranges::copy(c.Read(logits + row * width, width), std::back_inserter(rows[row]));
  }
  c.Run(sort);
  for (int64_t row = 0; row < sort.rows; ++row) {
    c.Expect(c.Read(sort.classes + row * sort.k, sort.k) == LargestFirst(rows[row], sort.k),
             "the largest logits are those of a stable sort");
  }
}

}  // namespace

std::vector<Suite> LogitSuites() {
  return {
      {"shaped_logits", ShapedLogits, 90, 0xe323a79ddd1c56a7},
      {"units", Units, 90, 0xa1380e1a4ceb12e8},
      {"margins", Margins, 60, 0xf060874c07443b11},
      {"kept_rows", KeptRows, 45, 0x29a19edada716e3a},
      {"largest_logits", LargestLogits, 90, 0x9c80a8ca57e59bf3},
  };
}

}  // namespace lossd::kernels
