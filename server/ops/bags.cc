#include "server/ops/bags.h"

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/ops/lookup.h"

namespace lossd::server {
namespace {

using kernels::BagMode;

BagMode ModeOf(const BoundCall& call) {
  const std::string& mode = call.options.Choice("mode");
  if (mode == "sum") return BagMode::kSum;
  return mode == "mean" ? BagMode::kMean : BagMode::kMax;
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

}  // namespace

OptionSpec BagModeOption(std::vector<std::string> modes) {
  return Choice("mode", "mean", std::move(modes),
                "How a bag's rows are combined. `per_sample_weights` needs 'sum'.");
}

void CheckBags(const BoundCall& call, int64_t bags, Violations& violations) {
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
  if (call.Has(bounds) && call[bounds].count() == 0 && (count > 0 || bags < 0)) {
    violations.push_back(
        {.reason = reason::kInvalidOffsets,
         .arguments = {bounds},
         .message = count > 0 ? absl::StrCat(Quote(bounds), " is empty, so the ", count,
                                             " indices in 'input' are in no bag.")
                              : "'offsets' is empty, but include_last_offset needs the last.",
         .fix = "give " + Quote(bounds) + " an entry for each bag."});
  }
}

BagBounds EmitBounds(const BoundCall& call, Program& program, int64_t bags) {
  if (!call.Has("lengths") && !call.Has("offsets")) return {};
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
  return {bounds, first_bad};
}

std::optional<kernels::SegmentSum> EmitBags(const BoundCall& call, Program& program,
                                            kernels::Bag bag, const Shape& shape,
                                            absl::FunctionRef<kernels::Lookup()> fetch) {
  bag.bag_length = call["input"].shape.back();
  bag.mode = ModeOf(call);
  bag.sample_weights = program.Floats(kSampleWeights);
  const kernels::Lookup given = bag.lookup;
  const DType type = ResultType(given.table.type);
  // A sum's trace needs none of the table.
  const bool sums = !call.gradients_only || bag.mode == BagMode::kMax;
  if (sums || call.WantsGradient(kSampleWeights)) bag.lookup = fetch();
  bag.out = sums ? program.Output(type, shape)
                 : program.SkippableOutput(type, shape).value_or(kernels::FloatsOut());
  if (call.wrt.empty()) {
    // There can be very many bags of no width, for no memory at all.
    if (bag.lookup.width > 0) program.Launch(bag);
    return std::nullopt;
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
  return kernels::SegmentSum{.lookup = given,
                             .upstream = upstream,
                             .mode = bag.mode,
                             .sample_weights = bag.sample_weights,
                             .trace = bag.trace};
}

TermsLayout LayOutTerms(const BoundCall& call, int64_t bags, int64_t width, int64_t most_rows) {
  const bool is_mean = ModeOf(call) == BagMode::kMean;
  return {.bounds_at = Aligned(ByteCount(DType::kFloat32, {{bags, width}})),
          .most_rows = most_rows,
          .terms = call["input"].count(),
          .has_factors = is_mean || call.Has(kSampleWeights),
          .factors_divide = is_mean,
          .divide_by_frequency = call.options.Flag("scale_grad_by_freq")};
}

const int64_t* EmitTerms(Shard& shard, const std::string& argument, kernels::SegmentSum sum,
                         int64_t bags, const TermsLayout& layout) {
  auto* const slots = shard.Workspace<int64_t>(layout.terms + 1);
  std::byte* const kept =
      shard.UnsummedGradient(argument, layout, [&](int64_t* listed, int64_t* rows) -> Kernel {
        return kernels::DistinctRows{sum.lookup, sum.order, slots, rows, listed};
      });
  sum.slots = slots;
  shard.Launch(kernels::ListTerms{
      sum, reinterpret_cast<int64_t*>(From(kept, layout.bounds_at)),
      reinterpret_cast<int64_t*>(From(kept, layout.places_at())),
      layout.has_factors ? reinterpret_cast<float*>(From(kept, layout.factors_at())) : nullptr});
  const int64_t width = sum.lookup.width;
  // The upstream may be the client's memory. A shard without positions has not received it.
  if (sum.lookup.count > 0 && width > 0) {
    shard.Launch(kernels::CopyRows{.in = sum.upstream,
                                   .in_stride = width,
                                   .rows = bags,
                                   .width = width,
                                   .out = {kept},
                                   .out_stride = width});
  }
  return slots;
}

}  // namespace lossd::server
