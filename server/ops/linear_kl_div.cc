#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/framework/forms.h"
#include "server/ops/head.h"
#include "server/ops/loss.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

// Of a mixture, so that its logarithm is finite.
constexpr float kLeastShare = 1e-30F;

// The reverse divergence is the forward one, with the heads in each other's places.
HeadPlan PlanOf(const BoundCall& call) {
  const double beta = call.options.Number("beta");
  std::vector<Head> heads = {HeadOf(call), TeacherOf(call)};
  if (beta == 1) std::swap(heads[0], heads[1]);
  const auto formula =
      beta == 0 || beta == 1 ? kernels::HeadFormula::kKlDiv : kernels::HeadFormula::kMixture;
  return {call, {std::move(heads), formula, /*may_ignore_rows=*/call.Has("mask")}};
}

void Advise(const std::vector<Operand>& operands, Violation& violation) {
  AdviseOnTransposedWeight("input", "linear_weight", operands, violation);
  AdviseOnTransposedWeight("teacher_input", "teacher_weight", operands, violation);
  if (violation.reason == reason::kDTypeMismatch && violation.arguments.back() == "mask") {
    violation.fix = "convert 'mask' to bool; to weigh rows, leave the loss unreduced.";
  }
}

void Check(const BoundCall& call, Violations& violations) {
  const Shape& student = call["linear_weight"].shape;
  const Shape& teacher = call["teacher_weight"].shape;
  if (teacher[0] >= student[0]) return PlanOf(call).Check(violations);
  const std::string expected = FormatShape({{student[0], teacher[1]}});
  violations.push_back(
      {.reason = reason::kShapeMismatch,
       .arguments = {"linear_weight", "teacher_weight"},
       .message = absl::StrCat("'teacher_weight' has the shape ", FormatShape(teacher),
                               ", but needs a row for each of the student's ", student[0],
                               " classes, as in ", expected, "."),
       .expected = expected,
       .actual = FormatShape(teacher),
       .fix = "use heads of one vocabulary. Only the teacher's may have more rows, as padding."});
}

Violation ExplainMask(const BadElement& bad) {
  return {
      .reason = reason::kInvalidValue,
      .message = bad.where + " is " + bad.value + ", but must be 1 for a row that counts, or 0.",
      .expected = "0 or 1",
      .fix = "if these are labels, pass labels != ignore_index."};
}

void Emit(const BoundCall& call, Program& program) {
  const HeadPlan plan = PlanOf(call);
  Loss loss(call, program, plan.row_shape());
  KeptRows kept(plan.rows());
  if (call.Has("mask")) {
    const int64_t* const mask = program.WidenIndices("mask", {.highest = 1}, ExplainMask);
    kept = KeptRows(program, mask, plan.rows(), /*ignore_index=*/0);
    loss.WeighTargets(mask, /*ignore_index=*/0, {});
  } else {
    loss.SetDenominator(plan.rows());
  }
  const double beta = call.options.Number("beta");
  const kernels::MergeBlocks whole = {
      .loss = {.inverse_temperature = InverseTemperature(call),
               .teacher_share = std::max(static_cast<float>(beta), kLeastShare),
               .student_share = static_cast<float>(1 - beta)},
      .losses = loss.Losses()};
  EmitHeads(call, program, plan, kept, whole, loss.Upstream());
  if (plan.HasSoftmaxPass()) loss.Reduce(whole.losses);
}

}  // namespace

Op LinearKlDivOp() {
  return {
      .name = "linear_kl_div",
      .summary =
          "A divergence for each row, between the softmaxes of two heads' logits over "
          "`temperature`: by default KL(teacher || student). The logits stay in float32 and never "
          "exist whole. A row whose `mask` is 0 has no loss and no gradient. The teacher's rows "
          "past the student's C are padding, and are left out of its softmax.",
      .forms = {{Float("input", "...,H").Differentiable(),
                 Float("linear_weight", "C,H").Differentiable().Shardable(),
                 Float("teacher_input", "...,T").Differentiable(),
                 Float("teacher_weight", "D,T").Differentiable().Shardable(),
                 Index("mask", "...").Optional(),
                 Float("linear_bias", "C").Optional().Differentiable().Shardable(),
                 Float("teacher_bias", "D").Optional().Differentiable().Shardable(),
                 NormalizersArgument()}},
      .options =
          {Reduction(),
           Temperature("Divides both heads' logits, after their caps. The loss is not scaled by "
                       "its square."),
           Number("beta", 0, 0, 1,
                  "0 gives KL(teacher, student), and 1 the reverse. Between, it is b KL(teacher, "
                  "M) + (1 - b) KL(student, M), with M = b teacher + (1 - b) student."),
           LogitScale(), Softcap(), LogitScale("teacher_"), Softcap("teacher_"), PrecisionOption(),
           MaxWorkspaceBytes(), ReturnNormalizers()},
      .returns =
          "float32: a scalar, or [...] unreduced. The mean divides by the number of rows that are "
          "not masked out. Extras when reduced: `sum` and `denominator`.",
      .advise = Advise,
      .check = Check,
      .emit = Emit,
  };
}

}  // namespace lossd::server
