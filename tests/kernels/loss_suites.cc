// Cases for the primitives of losses.

#include <algorithm>

#include "kernels/math/lane.h"
#include "tests/kernels/suites.h"

namespace lossd::kernels {
namespace {

using Promise = Case::Promise;

void RunSoftmax(Case& c, int64_t classes) {
  CrossEntropy args = {.classes = classes, .ignore_index = kIgnored};
  args.inner = c.OneIn(3) ? c.Size(2 * kMost / (args.classes + 8)) : 1;
  args.outer = c.Size(3 * kMost / (args.classes + 8) / std::max<int64_t>(args.inner, 1));
  const int64_t rows = args.outer * args.inner;
  const int64_t count = rows * args.classes;
  const double range = c.OneOf({1.0, 8.0, 100.0});
  args.logits = c.Floats(count, -range, range);
  if (c.OneIn(3)) {
    args.probabilities = c.Floats(count, 0, 1);
    args.grad_probabilities = c.MaybeOut(count);
  } else {
    args.targets = c.Int64s(c.Labels(args.classes, rows));
    args.correct = c.Int64s({7});
  }
  if (c.OneIn(2)) args.class_weights = c.Floats(args.classes, 0, 2);
  args.smoothing = c.OneOf({0.0F, 0.0F, 0.0F, 0.1F, 1.0F});
  args.upstream = c.AnyUpstream(rows);
  args.losses = c.Space<float>(rows);
  args.grad_logits = c.MaybeOut(count);
  if (c.OneIn(4)) {
    args.grad_logits = {c.Floats32(count, -range, range)};
    args.logits = {args.grad_logits.data};
  }
  c.Run(args);
}

void Softmaxes(Case& c) { RunSoftmax(c, c.Size(kMost)); }

void SoftmaxesOfOneBlock(Case& c) { RunSoftmax(c, c.OneIn(8) ? kBlock : c.Size(kBlock)); }

// The lengths at which a GPU shares a row out differently.
int64_t ClassesAtAnEdge(Case& c) {
  return c.OneOf({8, 21, 32, 48, 64, 96, 150, 255, 256, 257, 1022, 1027, 5121, 16'384, 16'385,
                  21'503, 32'770});
}

void SoftmaxesAtEdges(Case& c) { RunSoftmax(c, ClassesAtAnEdge(c)); }

// Each target is a maximum, and most have an equal one before or after them.
void TiedSoftmaxes(Case& c) {
  constexpr int64_t kRows = 9;
  const int64_t classes = ClassesAtAnEdge(c);
  const std::vector<int64_t> targets = c.ValuesBelow(classes, kRows);
  std::vector<float> logits(kRows * classes, -1.0F);
  int64_t firsts = 0;
  for (int64_t row = 0; row < kRows; ++row) {
    const int64_t distance =
        c.OneOf<int64_t>({0, 1, -1, -3, -200, -kTile, kTile, -kBlock, -5 * kBlock});
    const int64_t other = std::clamp<int64_t>(targets[row] + distance, 0, classes - 1);
    logits[row * classes + targets[row]] = logits[row * classes + other] = 2.0F;
    if (other >= targets[row]) ++firsts;
  }
  const CrossEntropy args = {.logits = {c.Copy(logits)},
                             .outer = kRows,
                             .classes = classes,
                             .targets = c.Int64s(targets),
                             .ignore_index = kIgnored,
                             .smoothing = c.OneOf({0.0F, 0.1F}),
                             .losses = c.Space<float>(kRows),
                             .correct = c.Int64s({0})};
  c.Run(args);
  c.Expect(c.Read(args.correct, 1)[0] == firsts, "only a first maximum is correct");
}

// Blocks lie at different heights, and some are all -inf, with or without mass.
void RunUnevenSoftmax(Case& c, int64_t classes, int64_t rows) {
  const int64_t count = classes * rows;
  std::vector<float> logits(count);
  std::vector<float> probabilities(count);
  for (int64_t first = 0; first < classes; first += kBlock) {
    const float height = c.OneOf({0.0F, 1.0F, -20.0F, -300.0F, -kInfinity});
    const float mass = c.OneIn(height == -kInfinity ? 8 : 1) ? 0x1p-20F : 0.0F;
    for (int64_t i = first * rows; i < Least(classes, first + kBlock) * rows; ++i) {
      logits[i] = height + static_cast<float>(c.Below(1 << 20)) * 0x1p-18F;
      probabilities[i] = mass * static_cast<float>(c.Below(9));
    }
  }
  float* const in_place = c.Copy(logits);
  CrossEntropy args = {.logits = {in_place},
                       .outer = 1,
                       .classes = classes,
                       .inner = rows,
                       .ignore_index = kIgnored,
                       .upstream = c.AnyUpstream(rows),
                       .losses = c.Space<float>(rows),
                       .grad_logits = {in_place}};
  if (c.OneIn(2)) {
    args.probabilities = {c.Copy(probabilities)};
    args.grad_probabilities = c.MaybeOut(count);
  } else {
    args.targets = c.Int64s(c.ValuesBelow(classes, rows));
  }
  c.Run(args);
  if (std::ranges::max(logits) == -kInfinity) return;
  const std::vector<float> losses = c.Read(args.losses, rows);
  c.Expect(std::ranges::all_of(losses, [](float loss) { return loss >= 0; }),
           "a block of -inf makes no NaN");
}

void UnevenSoftmaxes(Case& c) {
  const int64_t classes = c.OneOf({4097, 8192, 8193, 12'290, 28'672, 70'001});
  RunUnevenSoftmax(c, classes, c.OneOf({1, 1, 3}));
}

// As many blocks as a GPU's shared memory holds the sums of, and one more.
void SoftmaxesOfManyBlocks(Case& c) { RunUnevenSoftmax(c, 512 * kBlock + c.OneOf({0, 5, 5}), 1); }

// Ignored rows are not read, so only the last one needs memory.
void SoftmaxesPast32Bits(Case& c) {
  constexpr int64_t kClasses = 1'500'001;
  constexpr int64_t kRows = 2900;
  std::vector<int64_t> labels(kRows, kIgnored);
  labels.back() = c.Below(kClasses);
  CrossEntropy args = {.logits = c.Floats(kClasses),
                       .outer = kRows,
                       .classes = kClasses,
                       .targets = c.Int64s(labels),
                       .ignore_index = kIgnored,
                       .smoothing = c.OneOf({0.0F, 0.1F}),
                       .losses = c.Space<float>(kRows)};
  args.logits.data = Before(args.logits.data, args.logits.type, (kRows - 1) * kClasses);
  c.Run(args);
}

// Over a tensor of [a, b, c], in any of its axes.
Broadcast AnyBroadcast(Case& c, const int64_t (&shape)[3]) {
  Broadcast broadcast;
  if (c.OneIn(2) || shape[0] * shape[1] * shape[2] == 0) return broadcast;
  int64_t inner = 1;
  int64_t count = 1;
  for (const int64_t size : {shape[2], shape[1], shape[0]}) {
    if (c.OneIn(2)) {
      broadcast.runs[broadcast.run_count++] = {inner, size};
      count *= size;
    }
    inner *= size;
  }
  if (c.OneIn(4)) broadcast = {.run_count = 1, .runs = {{1, count = inner}}};
  broadcast.values = c.Floats(count, 0, 3);
  return broadcast;
}

void ElementwiseLosses(Case& c) {
  int64_t shape[3] = {c.OneOf({1, 1, 3}), 1, c.Size(kMost / 3)};
  shape[1] = c.OneIn(2) ? 1 : c.Size(kMost / 3 / (shape[2] + 1));
  const int64_t count = shape[0] * shape[1] * shape[2];
  const auto formula = static_cast<Formula>(c.Below(static_cast<int>(Formula::kHuber) + 1));
  const double lowest = formula == Formula::kKlDivLogTarget ? -100 : c.OneOf({0.0, 0.0, -0.011});
  const double range = c.OneOf({1.0, 20.0, 100.0});
  c.Run(ElementwiseLoss{
      .formula = formula,
      .input = c.Floats(count, -range, range),
      .target = c.Floats(count, lowest, 1),
      .count = count,
      .parameter = c.OneOf({1.0F, 0.25F}),
      .parameters = AnyBroadcast(c, shape),
      .weights = AnyBroadcast(c, shape),
      .upstream = c.AnyUpstream(count),
      .losses = c.OneIn(2) ? c.Space<float>(count) : nullptr,
      .tile_sums =
          c.OneIn(4) ? nullptr : c.Space<float>(CeilDiv(count, kTile), Promise::kBitsButOfNans),
      .grad_input = c.MaybeOut(count),
      .grad_target = c.MaybeOut(count),
      .first_bad = c.Int64s({kNoneBad})});
}

// Reduced, unweighted, and with no gradient but the input's, which the CPU has a loop for.
void UsualElementwiseLosses(Case& c) {
  const int64_t count = kTile + c.Size(8 * kTile);
  const auto formula = static_cast<Formula>(c.Below(static_cast<int>(Formula::kHuber) + 1));
  const double lowest = formula == Formula::kKlDivLogTarget ? -100 : c.OneOf({0.0, 0.0, -0.011});
  c.Run(ElementwiseLoss{.formula = formula,
                        .input = c.Floats(count, -100, 100),
                        .target = c.Floats(count, lowest, 1),
                        .count = count,
                        .parameter = c.OneOf({1.0F, 0.25F}),
                        .upstream = {c.Floats(1)},
                        .tile_sums = c.Space<float>(CeilDiv(count, kTile), Promise::kBitsButOfNans),
                        .grad_input = c.MaybeOut(count),
                        .first_bad = c.Int64s({kNoneBad})});
}

void RowLosses(Case& c) {
  RowLoss args = {.formula = RowFormula::kTriplet, .width = c.Size(kMost / 2)};
  args.rows = c.Size(kMost / (args.width + 64));
  const int64_t count = args.rows * args.width;
  const double range = c.OneOf({1.0, 8.0, 100.0});
  for (int n = 0; n < 3; ++n) {
    if (c.OneIn(4)) {
      args.gradients[n] = {c.Floats32(count, -range, range)};
      args.inputs[n] = {args.gradients[n].data};
    } else {
      args.inputs[n] = c.Floats(count, -range, range);
      args.gradients[n] = c.MaybeOut(count);
    }
  }
  args.triplet = {static_cast<Norm>(c.Below(3)), c.OneIn(2), c.OneOf({0.0F, 1.0F, 1e4F}),
                  c.OneOf({0.0F, 1e-6F}), c.OneOf({0.0F, 2.0F})};
  args.upstream = c.AnyUpstream(args.rows);
  args.losses = c.Space<float>(args.rows);
  c.Run(args);
}

void Triplets(Case& c) {
  const int64_t width = c.Size(10'000);
  const int64_t count = c.Size(width > 130 ? 10 : 130);
  const FloatsIn input = c.Floats(count * width);
  const RowLoss measure = {.formula = RowFormula::kSquaredDistance,
                           .inputs = {input, input},
                           .rows = count * count,
                           .width = width,
                           .pairs_of = count,
                           .losses = c.Space<float>(count * count)};
  c.Run(measure);
  c.Run(HardestTriplets{measure.losses, c.Indices(c.ValuesBelow(c.OneOf({1, 2, 9, 1000}), count)),
                        count, c.Space<int64_t>(3 * count), c.Int64s({kNoneBad})});
}

void Selections(Case& c) {
  const int64_t classes = c.Size(kMost);
  const int64_t inner = c.OneOf({1, 1, 3});
  const int64_t outer = c.Size(kMost / (classes + 32) + 1);
  const int64_t rows = outer * inner;
  const int64_t* const targets = c.Int64s(c.Labels(classes, rows));
  const FloatsIn input = c.Floats(rows * classes);
  c.Run(PickedLoss{input, outer, classes, inner, targets,
                   c.OneIn(2) ? c.Floats(classes, 0, 2) : FloatsIn{}, kIgnored, c.AnyUpstream(rows),
                   c.Space<float>(rows), c.MaybeOut(rows * classes)});
}

}  // namespace

std::vector<Suite> LossSuites() {
  return {
      {"softmaxes", Softmaxes, 600, 0xe31511ef839d5386},
      {"softmaxes_of_one_block", SoftmaxesOfOneBlock, 300, 0x792cb41ee5570b72},
      {"softmaxes_at_edges", SoftmaxesAtEdges, 150, 0x3675e961156f65ba},
      {"tied_softmaxes", TiedSoftmaxes, 60, 0xe0ef188bf8e83c6a},
      {"uneven_softmaxes", UnevenSoftmaxes, 60, 0x13fd9377d30a96c8},
      {"softmaxes_of_many_blocks", SoftmaxesOfManyBlocks, 8, 0xe0bf75c859110950},
      {"softmaxes_past_32_bits", SoftmaxesPast32Bits, 3, 0x72003a4136ba8bb7},
      {"elementwise_losses", ElementwiseLosses, 480, 0x4ba9590094b6ef20},
      {"usual_elementwise_losses", UsualElementwiseLosses, 180, 0x7e1946e8933f3534},
      {"row_losses", RowLosses, 360, 0x4ee0edcd3213ec8e},
      {"triplets", Triplets, 90, 0x6a179e94d9e83e7f},
      {"selections", Selections, 120, 0x0bdf1b4c4d17fcfb},
  };
}

}  // namespace lossd::kernels
