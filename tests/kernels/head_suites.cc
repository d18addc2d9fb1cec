// Cases for the primitives that take a head's logits a block at a time.

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/math/lane.h"
#include "tests/kernels/suites.h"

namespace lossd::kernels {
namespace {

using Promise = Case::Promise;
using Values = std::vector<float>;

bool HaveSameBits(const Values& a, const Values& b) {
  return std::ranges::equal(a, b, [](float x, float y) { return ToBits(x) == ToBits(y); });
}

HeadLoss AnyShape(Case& c, HeadFormula formula) {
  const auto classes =
      c.OneIn(2)
          ? std::max<int64_t>(c.Size(kBlock), 1)
          : c.OneOf<int64_t>({4095, 4096, 4097, 5123, 8192, 8193, 12'290, 20'481, 28'672, 50'257});
  return {.formula = formula, .rows = c.Size(kMost / 2 / (classes + 64) + 2), .classes = classes};
}

// Calls body(start, width) for each block of each row.
template <class Body>
void ForBlocksOfRows(const HeadLoss& loss, Body body) {
  for (int64_t row = 0; row < loss.rows; ++row) {
    for (int64_t first = 0; first < loss.classes; first += kBlock)
      body(row * loss.classes + first, Least(kBlock, loss.classes - first));
  }
}

// Some blocks are all -inf, some lie too low for Exp, and some tie for the maximum.
Values AwkwardLogits(Case& c, const HeadLoss& loss) {
  const float range = c.OneOf({1.0F, 8.0F, 100.0F});
  const int64_t count = loss.rows * loss.classes;
  Values logits = c.Read(c.Floats32(count, -range, range), count);
  ForBlocksOfRows(loss, [&](int64_t start, int64_t width) {
    const std::span block = std::span(logits).subspan(start, width);
    if (c.OneIn(6)) std::ranges::fill(block, -kInfinity);
    if (c.OneIn(6)) {
      for (float& logit : block) logit = IsNumber(logit) ? logit - 300 : logit;
    }
    if (c.OneIn(3)) block[c.Below(width)] = range;
    if (c.OneIn(40)) block[c.Below(width)] = std::numeric_limits<float>::quiet_NaN();
  });
  return logits;
}

struct HeadResults {
  Values losses;
  std::vector<int64_t> predictions;
  int64_t correct = 0;
  std::vector<Values> gradients;  // The logits of a head whose gradient is not wanted.
  const float* normalizers = nullptr;
};

// Takes each head's whole [rows, classes].
HeadResults RunHead(Case& c, const HeadLoss& loss, const std::vector<Values>& logits,
                    Upstream upstream, int unwanted = -1, LogitShape shape = {}) {
  const HeadSizes sizes = SizesOf(loss.formula);
  const int64_t block_floats = loss.rows * sizes.summary;
  auto* const summaries = c.Space<float>(CeilDiv(loss.classes, kBlock) * block_floats);
  const bool predicts = loss.formula == HeadFormula::kCrossEntropy;
  const MergeBlocks merge = {.loss = loss,
                             .summaries = summaries,
                             .normalizers = c.Space<float>(loss.rows * sizes.normalizer),
                             .losses = c.Space<float>(loss.rows * sizes.values),
                             .predictions = predicts ? c.Space<int64_t>(loss.rows) : nullptr,
                             .correct = c.Int64s({0})};
  std::vector<BlockGradient> blocks;
  for (int64_t first = 0; first < loss.classes; first += kBlock) {
    BlockGradient block = {.loss = loss,
                           .block = first / kBlock,
                           .normalizers = merge.normalizers,
                           .upstream = upstream,
                           .shapes = {shape, shape}};
    for (int head = 0; head < std::ssize(logits); ++head) {
      Values part;
      for (int64_t row = 0; row < loss.rows; ++row) {
        const auto from = logits[head].begin() + row * loss.classes + first;
        part.insert(part.end(), from, from + Least(kBlock, loss.classes - first));
      }
      block.logits[head] = c.Copy(part);
      block.wanted[head] = head != unwanted;
    }
    c.Run(SummarizeBlock{.loss = loss,
                         .block = block.block,
                         .logits = {block.logits[0], block.logits[1]},
                         .summaries = summaries + block.block * block_floats});
    blocks.push_back(block);
  }
  c.Run(merge);

  HeadResults results = {c.Read(merge.losses, loss.rows * sizes.values),
                         c.Read(merge.predictions, predicts ? loss.rows : 0),
                         c.Read(merge.correct, 1)[0], logits, merge.normalizers};
  for (const BlockGradient& block : blocks) {
    c.Run(block);
    const int64_t first = block.block * kBlock;
    const int64_t width = Least(kBlock, loss.classes - first);
    for (size_t head = 0; head < logits.size(); ++head) {
      const Values part = c.Read(block.logits[head], loss.rows * width);
      for (int64_t row = 0; row < loss.rows; ++row)
        std::copy_n(&part[row * width], width,
                    &results.gradients[head][row * loss.classes + first]);
    }
  }
  return results;
}

void HeadCrossEntropies(Case& c) {
  HeadLoss loss = AnyShape(c, HeadFormula::kCrossEntropy);
  const Values logits = AwkwardLogits(c, loss);
  float* const whole = c.Copy(logits, Promise::kNothing);
  std::vector<int64_t> predictions(loss.rows);
  for (int64_t row = 0; row < loss.rows; ++row) {
    float maximum = -kInfinity;
    for (int64_t i = 0; i < loss.classes; ++i) {
      if (!(logits[row * loss.classes + i] > maximum)) continue;
      maximum = logits[row * loss.classes + i];
      predictions[row] = i;
    }
  }

  std::vector<int64_t> labels = c.Labels(loss.classes, loss.rows);
  for (int64_t row = 0; row < loss.rows; ++row) {
    if (c.OneIn(3) || labels[row] == kIgnored) labels[row] = predictions[row];
  }
  loss.targets = c.Int64s(labels);
  if (c.OneIn(2)) loss.class_weights = c.Floats(loss.classes, 0, 2);
  loss.smoothing = c.OneOf({0.0F, 0.0F, 0.1F, 1.0F});
  const Upstream upstream = c.AnyUpstream(loss.rows);
  const HeadResults results = RunHead(c, loss, {logits}, upstream);
  c.Expect(results.predictions == predictions, "a head predicts the first largest logit");

  const CrossEntropy alone = {.logits = {whole},
                              .outer = loss.rows,
                              .classes = loss.classes,
                              .targets = loss.targets,
                              .class_weights = loss.class_weights,
                              .ignore_index = kIgnored,
                              .smoothing = loss.smoothing,
                              .upstream = upstream,
                              .losses = c.Space<float>(loss.rows, Promise::kNothing),
                              .correct = c.Copy<int64_t>({0}, Promise::kNothing),
                              .grad_logits = {whole}};
  c.Run(alone);
  c.Expect(HaveSameBits(results.losses, c.Read(alone.losses, loss.rows)) &&
               HaveSameBits(results.gradients[0], c.Read(whole, std::ssize(logits))) &&
               results.correct == c.Read(alone.correct, 1)[0],
           "a head has the bits of CrossEntropy");
}

void HeadDivergences(Case& c) {
  HeadLoss loss = AnyShape(c, HeadFormula::kKlDiv);
  const std::vector<Values> logits = {AwkwardLogits(c, loss), AwkwardLogits(c, loss)};
  loss.inverse_temperature = c.OneOf({1.0F, 0.3F});
  const Upstream upstream = c.AnyUpstream(loss.rows);
  const int unwanted = c.OneOf({-1, 0, 1});
  RunHead(c, loss, logits, upstream, unwanted);
}

// The Python tests hold these to float64.
void HeadsWithOptions(Case& c) {
  HeadLoss loss = AnyShape(
      c, c.OneOf({HeadFormula::kCrossEntropy, HeadFormula::kLogProbs, HeadFormula::kKlDiv}));
  std::vector<Values> logits = {AwkwardLogits(c, loss)};
  const LogitShape shape = {c.OneOf({1.0F, 0.3F}), c.OneOf({0.0F, 100.0F})};
  loss.inverse_temperature = c.OneOf({1.0F, 0.3F});
  loss.z_loss = c.OneOf({0.0F, 1e-3F});
  loss.smoothing = c.OneOf({0.0F, 0.1F});
  loss.targets = c.Int64s(c.ValuesBelow(loss.classes, loss.rows));
  if (c.OneIn(2)) loss.class_weights = c.Floats(loss.classes, 0, 2);
  if (loss.formula == HeadFormula::kKlDiv) logits.push_back(AwkwardLogits(c, loss));
  const Upstream upstream = c.AnyUpstream(loss.rows * SizesOf(loss.formula).values);
  const HeadResults results = RunHead(c, loss, logits, upstream, -1, shape);
  if (loss.formula != HeadFormula::kKlDiv) return;
  loss.formula = HeadFormula::kMixture;
  loss.softmaxes = results.normalizers;
  loss.teacher_share = c.OneOf({0.5F, 0.125F});
  loss.student_share = 1 - loss.teacher_share;
  RunHead(c, loss, logits, upstream, c.OneOf({-1, 0, 1}), shape);
}

std::vector<double> LogSoftmax(const Values& logits, double cooling) {
  const double maximum = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp((logit - maximum) * cooling);
  std::vector<double> logs;
  logs.reserve(logits.size());
  for (const float logit : logits) logs.push_back((logit - maximum) * cooling - std::log(sum));
  return logs;
}

// To 1e-5 of the largest.
bool IsClose(const Values& actual, const std::vector<double>& expected) {
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  return std::ranges::equal(actual, expected, [&](double a, double b) {
    return a == b || (std::isfinite(b) && std::abs(a - b) <= 1e-5 * largest);
  });
}

HeadLoss LongRow(Case& c, HeadFormula formula) {
  return {.formula = formula, .rows = 1, .classes = c.OneOf({4097, 8192, 12'290, 50'257})};
}

Values PlainLogits(Case& c, int64_t classes, float range) {
  Values logits(classes);
  for (float& logit : logits)
    logit = static_cast<float>(c.Below(1 << 24) - (1 << 23)) * 0x1p-23F * range;
  return logits;
}

// Any block but the first, with the given chance.
void RuleOutBlocks(Case& c, Values& logits, int64_t one_in) {
  for (int64_t first = kBlock; first < std::ssize(logits); first += kBlock) {
    if (c.OneIn(one_in))
      std::fill_n(&logits[first], Least(kBlock, std::ssize(logits) - first), -kInfinity);
  }
}

void DivergencesAgainstFloat64(Case& c) {
  HeadLoss loss = LongRow(c, HeadFormula::kKlDiv);
  loss.inverse_temperature = c.OneOf({1.0F, 0.25F});
  const float range = c.OneOf({4.0F, 12.0F});
  Values teacher = PlainLogits(c, loss.classes, range);
  if (c.OneIn(3)) teacher.back() -= 300;  // It still has mass.
  RuleOutBlocks(c, teacher, 3);
  Values student = PlainLogits(c, loss.classes, range);
  const float distance = c.OneOf({1.0F, 1.0F, 1.0F, 1e-3F, 0.0F});
  if (distance < 1) {
    for (int64_t i = 0; i < loss.classes; ++i) student[i] = teacher[i] + student[i] * distance;
  } else if (c.OneIn(2)) {
    RuleOutBlocks(c, student, 2);
  }
  const HeadResults results = RunHead(c, loss, {student, teacher}, {{c.Copy<float>({1})}});
  if (distance == 0) {
    const Values zeros(loss.classes);
    return c.Expect(
        results.losses[0] == 0 && results.gradients[0] == zeros && results.gradients[1] == zeros,
        "equal logits give zeros");
  }

  const double cooling = loss.inverse_temperature;
  const std::vector<double> log_q = LogSoftmax(student, cooling);
  const std::vector<double> log_p = LogSoftmax(teacher, cooling);
  std::vector<double> grad_student(loss.classes);
  std::vector<double> grad_teacher(loss.classes);
  double divergence = 0;
  for (int64_t i = 0; i < loss.classes; ++i) {
    grad_student[i] = (std::exp(log_q[i]) - std::exp(log_p[i])) * cooling;
    if (teacher[i] > -kInfinity) divergence += std::exp(log_p[i]) * (log_p[i] - log_q[i]);
  }
  if (distance < 1) {
    return c.Expect(results.losses[0] >= 0 && std::abs(results.losses[0] - divergence) <= 1e-6,
                    "a student near its teacher has a loss within 1e-6");
  }
  for (int64_t i = 0; i < loss.classes; ++i) {
    if (teacher[i] > -kInfinity)
      grad_teacher[i] = std::exp(log_p[i]) * (log_p[i] - log_q[i] - divergence) * cooling;
  }
  c.Expect(IsClose(results.losses, {divergence}) && IsClose(results.gradients[0], grad_student) &&
               (std::isinf(divergence) || IsClose(results.gradients[1], grad_teacher)),
           "a divergence is close to float64's");
}

void CrossEntropiesAgainstFloat64(Case& c) {
  HeadLoss loss = LongRow(c, HeadFormula::kCrossEntropy);
  Values logits = PlainLogits(c, loss.classes, c.OneOf({4.0F, 30.0F}));
  RuleOutBlocks(c, logits, 4);
  const bool weighs_all = c.OneIn(2);
  Values weights(loss.classes);
  for (int64_t i = 0; i < loss.classes; ++i)
    weights[i] = weighs_all || logits[i] > -kInfinity ? static_cast<float>(1 + i % 3) : 0.0F;
  const int64_t target = c.Below(loss.classes);
  loss.targets = c.Int64s({target});
  loss.class_weights = {c.Copy(weights)};
  loss.smoothing = c.OneOf({0.0F, 0.25F});
  const HeadResults results = RunHead(c, loss, {logits}, {{c.Copy<float>({1})}});

  const std::vector<double> logs = LogSoftmax(logits, 1);
  std::vector<double> masses(loss.classes);
  double total_mass = 0;
  double expected = 0;
  for (int64_t i = 0; i < loss.classes; ++i) {
    const double smoothing = loss.smoothing;
    masses[i] = weights[i] * ((i == target ? 1 - smoothing : 0) + smoothing / loss.classes);
    total_mass += masses[i];
    if (masses[i] > 0) expected -= masses[i] * logs[i];
  }
  std::vector<double> gradient(loss.classes);
  for (int64_t i = 0; i < loss.classes; ++i)
    gradient[i] = std::exp(logs[i]) * total_mass - masses[i];
  c.Expect(IsClose(results.losses, {expected}) && IsClose(results.gradients[0], gradient),
           "a cross entropy is close to float64's");
}

// Normalizers may come from a client.
void AnyNormalizers(Case& c) {
  HeadLoss loss = {.formula = static_cast<HeadFormula>(c.Below(4)),
                   .rows = c.Size(16),
                   .classes = 1 + c.Size(kBlock - 1)};
  loss.targets = c.Int64s(c.ValuesBelow(loss.classes, loss.rows));
  const std::vector<int64_t> drawn =
      c.ValuesBelow(int64_t{1} << 32, loss.rows * SizesOf(loss.formula).normalizer);
  const uint32_t* const bits = c.Copy(std::vector<uint32_t>(drawn.begin(), drawn.end()));
  const int64_t count = loss.rows * loss.classes;
  c.Run(BlockGradient{.loss = loss,
                      .logits = {c.Floats32(count), c.Floats32(count)},
                      .wanted = {true, true},
                      .normalizers = c.OneIn(2) ? c.Floats32(std::ssize(drawn))
                                                : reinterpret_cast<const float*>(bits),
                      .upstream = c.AnyUpstream(loss.rows * SizesOf(loss.formula).values)});
}

}  // namespace

std::vector<Suite> HeadSuites() {
  return {
      {"head_cross_entropies", HeadCrossEntropies, 240, 0x8c01a03f185b29e9},
      {"head_divergences", HeadDivergences, 150, 0xcc367a6421555eb2},
      {"heads_with_options", HeadsWithOptions, 180, 0xa4e80202690c92df},
      {"cross_entropies_against_float64", CrossEntropiesAgainstFloat64, 45, 0x5e9c2f57657dc7ec},
      {"divergences_against_float64", DivergencesAgainstFloat64, 90, 0xf50c09fc030cc3b4},
      {"any_normalizers", AnyNormalizers, 45, 0x0fe0c81284532cf7},
  };
}

}  // namespace lossd::kernels
