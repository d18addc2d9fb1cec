#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/ops/lookup.h"
#include "server/ops/registry.h"
#include "server/ops/table.h"

namespace lossd::server {
namespace {

using kernels::BagMode;

BagMode ModeOf(const BoundCall& call) {
  const std::string& mode = call.options.Choice("mode");
  if (mode == "sum") return BagMode::kSum;
  return mode == "mean" ? BagMode::kMean : BagMode::kMax;
}

// -1 where the offsets lack even their last.
int64_t BagCount(const BoundCall& call) {
  if (call.Has("lengths")) return call["lengths"].count();
  if (!call.Has("offsets")) return call["input"].shape[0];
  return call["offsets"].count() - (call.options.Flag("include_last_offset") ? 1 : 0);
}

void Advise(const std::vector<Operand>& /*operands*/, Violation& violation) {
  if (violation.reason == reason::kMissingArgument && violation.arguments[0] == "offsets") {
    violation.fix = "pass 'offsets' or 'lengths', or make 'input' 2-D with a bag in each row.";
  }
}

void Check(const BoundCall& call, Violations& violations) {
  CheckLookup(call, violations);
  const std::string mode = Quote(call.options.Choice("mode"));
  if (call.Has(kSampleWeights) && ModeOf(call) != BagMode::kSum) {
    violations.push_back(BadOption("mode", mode, "'sum' when there are 'per_sample_weights'",
                                   "pass mode='sum', or leave the weights out."));
    violations.back().arguments.emplace_back(kSampleWeights);
  }
  if (ModeOf(call) == BagMode::kMax && call.options.Flag("scale_grad_by_freq")) {
    violations.push_back(BadOption("scale_grad_by_freq", "True", "False when 'mode' is 'max'",
                                   "leave it out, or use another mode."));
  }
  const int64_t count = call["input"].count();
  if (ModeOf(call) == BagMode::kMax && count > UINT32_MAX) {
    violations.push_back({.reason = reason::kLimitExceeded,
                          .arguments = {"input"},
                          .message = "mode 'max' takes fewer than 2^32 indices.",
                          .fix = "send the bags in several calls."});
  }
  const std::string bounds = call.Has("lengths") ? "lengths" : "offsets";
  if (call.Has(bounds) && call[bounds].count() == 0 && (count > 0 || BagCount(call) < 0)) {
    violations.push_back(
        {.reason = reason::kInvalidOffsets,
         .arguments = {bounds},
         .message = count > 0 ? absl::StrCat(Quote(bounds), " is empty, so the ", count,
                                             " indices in 'input' are in no bag.")
                              : "'offsets' is empty, but include_last_offset needs the last.",
         .fix = "give " + Quote(bounds) + " an entry for each bag."});
  }
}

Violation ExplainOffset(const BadElement& bad, int64_t total) {
  const int64_t offset = bad.integer_at(bad.index);
  const auto because = [&](const std::string& expected, const std::string& why, const char* fix) {
    return Violation{
        .reason = reason::kInvalidOffsets,
        .message = absl::StrCat(bad.where, " is ", bad.value, ", but must be ", expected, why, "."),
        .expected = expected,
        .fix = fix};
  };
  constexpr char kMaybeLengths[] =
      "give each bag's start; if these are sizes, pass them as 'lengths'.";
  if (bad.index == 0 && offset != 0) return because("0", "", kMaybeLengths);
  if (offset > total) {
    return because(absl::StrCat("at most ", total), ", the length of 'input'",
                   "make the offsets from the same batch as 'input'.");
  }
  if (bad.index > 0 && offset < bad.integer_at(bad.index - 1)) {
    return because(absl::StrCat("at least ", bad.integer_at(bad.index - 1)),
                   ", the offset before it", kMaybeLengths);
  }
  return because(absl::StrCat(total), ", the length of 'input', with include_last_offset",
                 "end 'offsets' with the length of 'input', or drop include_last_offset.");
}

Violation ExplainLength(const BadElement& bad, int64_t total) {
  if (bad.integer_at(bad.index) < 0) return ExplainNegativeLength(bad);
  return {.reason = reason::kInvalidOffsets,
          .message = absl::StrCat("the lengths must add up to ", total, ", the length of 'input', ",
                                  "which ", bad.where, " = ", bad.value, " rules out."),
          .expected = absl::StrCat("a sum of ", total),
          .fix = "make the lengths from the same batch as 'input'."};
}

// Null for a 2-D input.
const int64_t* EmitBounds(const BoundCall& call, Program& program, int64_t bags) {
  if (!call.Has("lengths") && !call.Has("offsets")) return nullptr;
  const int64_t total = call["input"].count();
  auto* const bounds = program.Workspace<int64_t>(bags + 1);
  int64_t* first_bad = nullptr;
  if (call.Has("lengths")) {
    first_bad = program.NewCheck("lengths",
                                 [=](const BadElement& bad) { return ExplainLength(bad, total); });
    program.Launch(kernels::Scan{program.Indices("lengths"), bags, total, /*must_reach_limit=*/true,
                                 bounds, first_bad});
  } else {
    first_bad = program.NewCheck("offsets",
                                 [=](const BadElement& bad) { return ExplainOffset(bad, total); });
    program.Launch(kernels::OffsetsToBounds{program.Indices("offsets"), call["offsets"].count(),
                                            bags, total, bounds, first_bad});
  }
  if (bags == 0) {
    program.AwaitChecks();
  } else {
    program.Launch(kernels::ResetBounds{first_bad, bags, total, bounds});
  }
  return bounds;
}

void Emit(const BoundCall& call, Program& program) {
  kernels::Bag bag = {
      .lookup = EmitLookup(call, program),
      .bags = BagCount(call),
      .bounds = EmitBounds(call, program, BagCount(call)),
      .bag_length = call["input"].shape.back(),
      .mode = ModeOf(call),
      .sample_weights = program.Floats(kSampleWeights),
  };
  Table table(call, program, bag.lookup, /*has_bags=*/true);
  const Shape shape = {bag.bags, bag.lookup.width};
  // A sum's trace needs none of the table.
  const bool sums = !call.gradients_only || bag.mode == BagMode::kMax;
  if (sums || call.WantsGradient(kSampleWeights)) bag.lookup = table.Fetch();
  bag.out = program.Output(ResultType(call["weight"].dtype), shape);
  if (call.wrt.empty()) {
    // There can be very many bags of no width, for no memory at all.
    if (bag.lookup.width > 0) program.Launch(bag);
    return;
  }

  bag.trace = {program.Workspace<int64_t>(bag.lookup.count), program.Workspace<float>(bag.bags)};
  if (bag.mode == BagMode::kMax)
    bag.trace.winners = program.Workspace<uint32_t>(ElementCount(shape));
  kernels::Bag forward = bag;
  if (!sums) forward.lookup.width = 0;
  program.Launch(forward);
  const kernels::FloatsIn upstream = program.GradOutput(ElementCount(shape));
  if (call.WantsGradient(kSampleWeights)) {
    program.Launch(kernels::LookupDots{bag.lookup, bag.trace.bag_of, upstream,
                                       program.Gradient(kSampleWeights)});
  }
  table.EmitGradient({.upstream = upstream,
                      .mode = bag.mode,
                      .sample_weights = bag.sample_weights,
                      .trace = bag.trace},
                     bag.bags);
}

Form WithBounds(const std::string& input_dimensions, const Form& bounds) {
  Form form = {Index("input", input_dimensions),
               Float("weight", "V,D").Differentiable().Shardable()};
  form.insert(form.end(), bounds.begin(), bounds.end());
  form.push_back(Float(kSampleWeights, input_dimensions).Optional().Differentiable());
  return form;
}

}  // namespace

Op EmbeddingBagOp() {
  return {
      .name = "embedding_bag",
      .summary =
          "The sum, mean or maximum of the rows of `weight` in each bag of indices. Bags "
          "start at `offsets`, have `lengths`, or are the rows of a 2-D `input`.",
      .forms = {WithBounds("N", {Index("offsets", "B")}), WithBounds("N", {Index("lengths", "B")}),
                WithBounds("N", {Index("lengths", "B,1")}), WithBounds("B,L", {})},
      .options = WithLookupOptions(
          {Choice("mode", "mean", {"sum", "mean", "max"},
                  "How a bag's rows are combined. `per_sample_weights` needs 'sum'."),
           Flag("include_last_offset", "Whether `offsets` has one more entry, which is N.")}),
      .returns =
          "[B,D], in the type of `weight`. An empty bag gives zeros. Of equal maxima, the "
          "first in the bag gets the gradient.",
      .advise = Advise,
      .check = Check,
      .emit = Emit,
  };
}

}  // namespace lossd::server
