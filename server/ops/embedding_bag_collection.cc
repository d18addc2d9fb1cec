// The bags of several tables, as those of one table whose rows are keys. So one check, one sort and
// one sum serve them all.

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "kernels/math/bags.h"
#include "server/ops/bags.h"
#include "server/ops/lookup.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

constexpr char kWeight[] = "weight.";

using Weights = std::vector<const Operand*>;

Weights WeightsOf(const BoundCall& call) {
  Weights weights;
  for (const Operand& operand : call.operands) {
    if (operand.name.starts_with(kWeight)) weights.push_back(&operand);
  }
  return weights;
}

// Its first two axes are the tables and their bags.
const Operand& Bagged(const BoundCall& call) {
  return call[call.Has("lengths") ? "lengths" : "input"];
}

void CheckLikeTheFirst(const Operand& weight, const Operand& first, Violations& violations) {
  if (weight.dtype == first.dtype) return;
  const std::string expected(DTypeName(first.dtype));
  const std::string actual(DTypeName(weight.dtype));
  violations.push_back({.reason = reason::kDTypeMismatch,
                        .arguments = {weight.name, first.name},
                        .message = absl::StrCat(Quote(weight.name), " is ", actual, ", but ",
                                                Quote(first.name), " is ", expected, "."),
                        .expected = expected,
                        .actual = actual,
                        .fix = "send a call for the tables of each type."});
}

void Check(const BoundCall& call, Violations& violations) {
  const Weights weights = WeightsOf(call);
  const Operand& bagged = Bagged(call);
  if (bagged.shape[0] != std::ssize(weights)) {
    violations.push_back(
        {.reason = reason::kShapeMismatch,
         .arguments = {bagged.name},
         .message = absl::StrCat(Quote(bagged.name), " has shape ", FormatShape(bagged.shape),
                                 ", but its first axis must count the weights, which are ",
                                 weights.size(), "."),
         .expected = absl::StrCat("a first axis of ", weights.size()),
         .actual = FormatShape(bagged.shape),
         .fix = "pass a weight for each feature, even where two features share one."});
  }
  for (const Operand* weight : weights) CheckLikeTheFirst(*weight, *weights[0], violations);
  const Operand* const least =
      std::ranges::min(weights, {}, [](const Operand* weight) { return weight->shape[0]; });
  CheckPaddingRow(call.options, least->shape[0], violations);
  CheckBags(call, bagged.shape[0] * bagged.shape[1], violations);
}

kernels::Lookup EmitKeys(const BoundCall& call, Program& program, const Weights& weights,
                         BagBounds bounds) {
  std::vector<kernels::TableEntry> entries;
  int64_t most_rows = 1;
  for (const Operand* weight : weights) {
    const int64_t rows = weight->shape[0];
    entries.push_back({program.Floats(weight->name).data, rows, PaddingRow(call.options, rows)});
    most_rows = std::max(most_rows, rows);
  }
  const bool has_empty_table = std::ranges::count(entries, 0, &kernels::TableEntry::rows) > 0;
  entries.emplace_back();  // The padding's.
  const Program::Slot bad_table = program.NewSlot();
  const auto explain = [=](const BadElement& bad) {
    const int64_t table = bad.word(bad_table.number);
    return ExplainIndex(bad, absl::StrCat(kWeight, table), entries[table].rows);
  };
  const int64_t count = call["input"].count();
  const kernels::KeyIndices keys = {
      .in = program.Indices("input"),
      .count = count,
      .tables = {program.Upload(entries), std::ssize(weights),
                 std::bit_width(static_cast<uint64_t>(most_rows - 1))},
      .bounds = bounds.starts,
      .step = call.Has("lengths") ? call["lengths"].shape[1] : count / std::ssize(weights),
      .first_bad_bound = bounds.first_bad,
      .out = program.Workspace<int64_t>(count),
      .first_bad = program.NewCheck("input", explain),
      .first_bad_table = bad_table.word};
  program.Launch(keys);
  if (has_empty_table) program.AwaitChecks();
  return {{nullptr, weights[0]->dtype},     weights[0]->shape[1], keys.out, count,
          kernels::PaddingKey(keys.tables), keys.tables};
}

// Gradients that stay on the server are runs of one list of rows. Each other is a dense sum.
void EmitGradients(const BoundCall& call, Program& program, const Weights& weights,
                   kernels::SegmentSum sum, int64_t bags) {
  const auto is_wanted = [&](const Operand* weight) { return call.WantsGradient(weight->name); };
  if (std::ranges::none_of(weights, is_wanted)) return;
  const kernels::Lookup lookup = sum.lookup;
  const int64_t tables = std::ssize(weights);
  int64_t all_rows = 0;
  for (const Operand* weight : weights) all_rows += weight->shape[0];
  const int64_t most_rows = std::min(lookup.count, all_rows);
  sum.order = EmitSort(program, lookup, lookup.padding_row + 1);
  sum.divide_by_frequency = call.options.Flag("scale_grad_by_freq");
  const auto kept = std::ranges::find_if(
      weights, [&](const Operand* weight) { return call.Accumulates(weight->name); });
  const int64_t* slots = nullptr;
  if (kept != weights.end()) {
    slots = EmitTerms(program.ShardsOf((*kept)->name)[0], (*kept)->name, sum, bags,
                      LayOutTerms(call, bags, lookup.width, most_rows));
  } else {
    const kernels::DistinctRows distinct = {
        lookup, sum.order, program.Workspace<int64_t>(lookup.count + 1),
        program.Workspace<int64_t>(most_rows), program.Workspace<int64_t>(1)};
    program.Launch(distinct);
    slots = distinct.slots;
  }

  // For each table, the positions and the distinct rows before it; and then of all.
  const kernels::CountBelow below = {.lookup = lookup,
                                     .order = sum.order,
                                     .slots = slots,
                                     .out = program.Workspace<int64_t>(2 * (tables + 1)),
                                     .count = tables + 1,
                                     .step = int64_t{1} << lookup.tables.row_bits};
  program.Launch(below);
  const size_t counts = program.Read(below.out, 2 * below.count);
  bool has_waited = false;
  for (int64_t table = 0; table < tables; ++table) {
    const Operand& weight = *weights[table];
    const size_t slot = counts + 2 * table;
    if (call.Accumulates(weight.name)) {
      program.ShareGradient(weight.name, {slot + 1, slot + 3});
    } else if (is_wanted(&weight)) {
      if (!std::exchange(has_waited, true)) program.AwaitCounts();
      const int64_t first = program.Word(slot).value_or(0);
      kernels::SegmentSum dense = sum;
      dense.order = From(sum.order, first);
      dense.lookup.count = program.Word(slot + 2).value_or(0) - first;
      dense.out = program.Gradient(weight.name);
      program.Zero(dense.out.data, dense.out.type, weight.count());
      program.Launch(dense);
    }
  }
}

void Emit(const BoundCall& call, Program& program) {
  const Weights weights = WeightsOf(call);
  const int64_t tables = std::ssize(weights);
  const int64_t each = Bagged(call).shape[1];
  const BagBounds bounds = EmitBounds(call, program, tables * each);
  const kernels::Bag bag = {.lookup = EmitKeys(call, program, weights, bounds),
                            .bags = tables * each,
                            .bounds = bounds.starts,
                            .interleaves = call.options.Flag("batch_first")};
  Shape shape = {tables, each, bag.lookup.width};
  if (bag.interleaves) std::swap(shape[0], shape[1]);
  const auto sum = EmitBags(call, program, bag, shape, [&] { return bag.lookup; });
  if (sum) EmitGradients(call, program, weights, *sum, bag.bags);
}

Form WithInput(Form form) {
  const std::string dimensions = form[0].dimensions;
  form.push_back(
      Float(absl::StrCat(kWeight, kNumber), absl::StrCat("V", kNumber, ",D")).Differentiable());
  form.push_back(Float(kSampleWeights, dimensions).Optional().Differentiable());
  return form;
}

}  // namespace

Op EmbeddingBagCollectionOp() {
  return {
      .name = "embedding_bag_collection",
      .summary =
          "`embedding_bag` for F features of B bags each, whose indices follow one another in "
          "`input`. "
          "Feature 0 uses `weight.0`, feature 1 `weight.1`, and so on for up to 512. The weights "
          "have one type, and are not sharded.",
      .forms = {WithInput({Index("input", "N"), Index("lengths", "F,B")}),
                WithInput({Index("input", "F,B,L")})},
      .options = WithLookupOptions(
          {BagModeOption({"sum", "mean"}), Flag("batch_first", "Whether the output is [B,F,D].")}),
      .returns = "[F,B,D], with the bits of a call for each feature.",
      .check = Check,
      .emit = Emit,
  };
}

}  // namespace lossd::server
