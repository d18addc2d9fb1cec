#include "server/ops/bags.h"
#include "server/ops/lookup.h"
#include "server/ops/registry.h"
#include "server/ops/table.h"

namespace lossd::server {
namespace {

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
  CheckBags(call, BagCount(call), violations);
}

void Emit(const BoundCall& call, Program& program) {
  const kernels::Bag bag = {.lookup = EmitLookup(call, program),
                            .bags = BagCount(call),
                            .bounds = EmitBounds(call, program, BagCount(call)).starts};
  Table table(call, program, bag.lookup, /*has_bags=*/true);
  const auto sum =
      EmitBags(call, program, bag, {bag.bags, bag.lookup.width}, [&] { return table.Fetch(); });
  if (sum) table.EmitGradient(*sum, bag.bags);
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
          {BagModeOption({"sum", "mean", "max"}),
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
