#include "server/framework/forms.h"
#include "server/ops/head.h"
#include "server/ops/labels.h"
#include "server/ops/loss.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

constexpr auto kFormula = kernels::HeadFormula::kCrossEntropy;

HeadPlan PlanOf(const BoundCall& call) {
  return {call, kFormula, {{"input", "linear_weight", "linear_bias"}}};
}

void Advise(const std::vector<Operand>& operands, Violation& violation) {
  AdviseOnTransposedWeight("input", "linear_weight", operands, violation);
  const Operand* weight = FindNamed(operands, "weight");
  if (FindNamed(operands, "linear_weight") == nullptr && weight != nullptr &&
      weight->shape.size() == 2) {
    violation.fix = "pass the head's matrix as 'linear_weight'; 'weight' scales each class's loss.";
  }
}

void Check(const BoundCall& call, Violations& violations) { PlanOf(call).Check(violations); }

void Emit(const BoundCall& call, Program& program) {
  const HeadPlan plan = PlanOf(call);
  Loss loss(call, program, plan.row_shape());
  kernels::MergeBlocks whole = {
      .loss = {.targets = CheckedLabels(call, program, plan.classes(), "linear_weight"),
               .ignore_index = call.options.Integer("ignore_index"),
               .class_weights = program.Floats("weight"),
               .smoothing = static_cast<float>(call.options.Number("label_smoothing"))},
      .losses = loss.Losses(),
      .correct = static_cast<int64_t*>(program.Extra("correct", DType::kInt64)),
  };
  whole.predictions =
      static_cast<int64_t*>(program.Extra("prediction", DType::kInt64, plan.row_shape()));
  program.Zero(whole.correct, DType::kInt64, 1);
  loss.WeighTargets(whole.loss.targets, whole.loss.ignore_index, whole.loss.class_weights);
  EmitHeads(call, program, plan,
            {.whole = whole,
             .upstream = loss.Upstream(),
             .has_targets = true,
             .has_class_weights = call.Has("weight")});
  if (plan.HasSoftmaxPass()) loss.Reduce(whole.losses);
}

}  // namespace

Op LinearCrossEntropyOp() {
  return {
      .name = "linear_cross_entropy",
      .summary =
          "`cross_entropy` of `linear(input, linear_weight, linear_bias)`, whose logits stay in "
          "float32 and never exist whole. `weight` scales each class.",
      .forms = {{Float("input", "...,H").Differentiable(),
                 Float("linear_weight", "C,H").Differentiable().Shardable(), Index("target", "..."),
                 Float("linear_bias", "C").Optional().Differentiable().Shardable(),
                 Float("weight", "C").Optional(), NormalizersArgument(kFormula)}},
      .options = {Reduction(), IgnoreIndex(), LabelSmoothing(), PrecisionOption(),
                  MaxWorkspaceBytes(), ReturnNormalizers()},
      .returns =
          "float32: a scalar, or [...] unreduced, which without `weight` or smoothing is minus "
          "each label's log-probability. The mean divides by the weights of the labels that are "
          "not ignored. Extras: `sum` and `denominator` when reduced; `prediction`, int64 [...], "
          "the first largest logit of each row, ignored or not; and `correct`, the number of rows "
          "where that is the label.",
      .advise = Advise,
      .check = Check,
      .emit = Emit,
  };
}

}  // namespace lossd::server
