#include "server/ops/head.h"
#include "server/ops/labels.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

HeadPlan PlanOf(const BoundCall& call) {
  return {call, {{HeadOf(call)}, kernels::HeadFormula::kLogProbs, /*may_ignore_rows=*/true}};
}

void Check(const BoundCall& call, Violations& violations) { PlanOf(call).Check(violations); }

void Emit(const BoundCall& call, Program& program) {
  const HeadPlan plan = PlanOf(call);
  Shape shape = plan.row_shape();
  shape.push_back(2);
  const kernels::MergeBlocks whole = {
      .loss = {.inverse_temperature = InverseTemperature(call)},
      .losses = static_cast<float*>(program.Output(DType::kFloat32, shape).data)};
  const KeptRows kept(program, SafeLabels(call, program, plan.classes(), "linear_weight"),
                      plan.rows(), call.options.Integer("ignore_index"));
  kernels::Upstream upstream;
  if (!call.wrt.empty()) upstream = {program.GradOutput(1), /*per_loss=*/call.Has(kGradOutput)};
  EmitHeads(call, program, plan, kept, whole, upstream);
}

}  // namespace

Op LinearLogProbsOp() {
  return {
      .name = "linear_log_probs",
      .summary =
          "For each row, the log-probability of its `target` under the softmax of a head's logits, "
          "and that softmax's entropy. The logits stay in float32 and never exist whole.",
      .forms = {{Float("input", "...,H").Differentiable(),
                 Float("linear_weight", "C,H").Differentiable().Shardable(), Index("target", "..."),
                 Float("linear_bias", "C").Optional().Differentiable().Shardable(),
                 NormalizersArgument()}},
      .options = {IgnoreIndex(), Temperature("Divides the logits, after `softcap`."), Normalize(),
                  LogitScale(), Softcap(), PrecisionOption(), MaxWorkspaceBytes(),
                  ReturnNormalizers()},
      .returns =
          "float32 [...,2]: the log-probability, and then the entropy. Both are 0 for a row that "
          "is ignored.",
      .advise = AdviseOnHead,
      .check = Check,
      .emit = Emit,
  };
}

}  // namespace lossd::server
