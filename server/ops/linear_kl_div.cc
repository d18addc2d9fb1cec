#include "server/framework/forms.h"
#include "server/ops/head.h"
#include "server/ops/loss.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

constexpr auto kFormula = kernels::HeadFormula::kKlDiv;

// The student's, then the teacher's. Neither has a bias.
std::vector<HeadNames> Names() {
  return {{"input", "linear_weight"}, {"teacher_input", "teacher_weight"}};
}

void Advise(const std::vector<Operand>& operands, Violation& violation) {
  for (const HeadNames& names : Names())
    AdviseOnTransposedWeight(names.input, names.weight, operands, violation);
  if (violation.reason == reason::kDTypeMismatch && violation.arguments.back() == "mask") {
    violation.fix = "convert 'mask' to bool; to weigh rows, leave the loss unreduced.";
  }
}

void Check(const BoundCall& call, Violations& violations) {
  HeadPlan(call, kFormula, Names()).Check(violations);
}

Violation ExplainMask(const BadElement& bad) {
  return {
      .reason = reason::kInvalidValue,
      .message = bad.where + " is " + bad.value + ", but must be 1 for a row that counts, or 0.",
      .expected = "0 or 1",
      .fix = "if these are labels, pass labels != ignore_index."};
}

// Null without a mask.
const int64_t* CheckedMask(const BoundCall& call, Program& program) {
  if (!call.Has("mask")) return nullptr;
  const int64_t* const mask = program.WidenIndices("mask", {.highest = 1}, ExplainMask);
  program.AwaitChecks();
  return mask;
}

void Emit(const BoundCall& call, Program& program) {
  const HeadPlan plan(call, kFormula, Names());
  Loss loss(call, program, plan.row_shape());
  const int64_t* const mask = CheckedMask(call, program);
  if (call.Has("mask")) {
    loss.WeighTargets(mask, /*ignore_index=*/0, {});
  } else {
    loss.SetDenominator(ElementCount(plan.row_shape()));
  }
  const kernels::MergeBlocks whole = {
      .loss = {.targets = mask,
               .inverse_temperature = static_cast<float>(1 / call.options.Number("temperature"))},
      .losses = loss.Losses()};
  EmitHeads(call, program, plan,
            {.whole = whole, .upstream = loss.Upstream(), .has_targets = call.Has("mask")});
  if (plan.HasSoftmaxPass()) loss.Reduce(whole.losses);
}

}  // namespace

Op LinearKlDivOp() {
  return {
      .name = "linear_kl_div",
      .summary =
          "KL(teacher || student) for each row, of the softmaxes of two heads' logits over "
          "`temperature`. The logits stay in float32 and never exist whole. A row whose `mask` is "
          "0 has no loss and no gradient.",
      .forms = {{Float("input", "...,H").Differentiable(),
                 Float("linear_weight", "C,H").Differentiable().Shardable(),
                 Float("teacher_input", "...,T").Differentiable(),
                 Float("teacher_weight", "C,T").Differentiable().Shardable(),
                 Index("mask", "...").Optional(), NormalizersArgument(kFormula)}},
      .options = {Reduction(),
                  Number("temperature", 1, 1e-30, 1e30,
                         "Divides both heads' logits. The loss is not scaled by its square."),
                  PrecisionOption(), MaxWorkspaceBytes(), ReturnNormalizers()},
      .returns =
          "float32: a scalar, or [...] unreduced. The mean divides by the number of rows that are "
          "not masked out. Extras when reduced: `sum` and `denominator`.",
      .advise = Advise,
      .check = Check,
      .emit = Emit,
  };
}

}  // namespace lossd::server
