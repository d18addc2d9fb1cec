#include "server/framework/forms.h"
#include "server/ops/head.h"
#include "server/ops/loss.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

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
  ChunkPlan(call, Names()).Check(call, violations);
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
  const ChunkPlan plan(call, Names());
  Loss loss(call, program, plan.row_shape());
  const int64_t* const mask = CheckedMask(call, program);
  if (call.Has("mask")) {
    loss.WeighTargets(mask, /*ignore_index=*/0, {});
  } else {
    loss.SetDenominator(ElementCount(plan.row_shape()));
  }
  const kernels::Upstream upstream = loss.Upstream();
  float* const losses = loss.Losses();
  const auto inverse_temperature = static_cast<float>(1 / call.options.Number("temperature"));

  const Head student(call, program, Names()[0], plan);
  const Head teacher(call, program, Names()[1], plan);
  plan.Launch(program, [=, classes = plan.classes()](Chunk chunk) {
    const kernels::RowLoss divergence = {
        .formula = kernels::RowFormula::kSoftmaxKl,
        .inputs = {{student.logits()}, {teacher.logits()}},
        .rows = chunk.rows,
        .width = classes,
        .mask = From(mask, chunk.first),
        .inverse_temperature = inverse_temperature,
        .upstream = From(upstream, chunk.first),
        .losses = From(losses, chunk.first),
        .gradients = {student.grad_logits(), teacher.grad_logits()}};
    std::vector<Kernel> kernels = {student.Forward(chunk), teacher.Forward(chunk), divergence};
    for (const Head& head : {student, teacher})
      head.Backward(chunk, mask, /*ignore_index=*/0, kernels);
    return kernels;
  });
  loss.Reduce(losses);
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
                 Float("linear_weight", "C,H").Differentiable(),
                 Float("teacher_input", "...,T").Differentiable(),
                 Float("teacher_weight", "C,T").Differentiable(), Index("mask", "...").Optional()}},
      .options = {Reduction(),
                  Number("temperature", 1, 1e-30, 1e30,
                         "Divides both heads' logits. The loss is not scaled by its square."),
                  MaxWorkspaceBytes()},
      .returns =
          "float32: a scalar, or [...] unreduced. The mean divides by the number of rows that are "
          "not masked out. Extras when reduced: `sum` and `denominator`.",
      .advise = Advise,
      .check = Check,
      .emit = Emit,
  };
}

}  // namespace lossd::server
