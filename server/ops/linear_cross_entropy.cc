#include "server/ops/head.h"
#include "server/ops/labels.h"
#include "server/ops/loss.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

HeadPlan PlanOf(const BoundCall& call) {
  return {call, {{HeadOf(call)}, kernels::HeadFormula::kCrossEntropy, /*may_ignore_rows=*/true}};
}

void Check(const BoundCall& call, Violations& violations) {
  CheckMargins(call, violations);
  PlanOf(call).Check(violations);
}

void Emit(const BoundCall& call, Program& program) {
  const HeadPlan plan = PlanOf(call);
  Loss loss(call, program, plan.row_shape());
  const int64_t* const labels = SafeLabels(call, program, plan.classes(), "linear_weight");
  const int64_t ignore_index = call.options.Integer("ignore_index");
  const KeptRows kept(program, labels, plan.rows(), ignore_index);
  kernels::MergeBlocks whole = {
      .loss = {.class_weights = program.Floats("weight"),
               .smoothing = static_cast<float>(call.options.Number("label_smoothing")),
               .z_loss = static_cast<float>(call.options.Number("z_loss"))},
      .losses = loss.Losses(),
      .correct = static_cast<int64_t*>(program.Extra("correct", DType::kInt64)),
  };
  whole.predictions =
      static_cast<int64_t*>(program.Extra("prediction", DType::kInt64, plan.row_shape()));
  program.Zero(whole.correct, DType::kInt64, 1);
  loss.WeighTargets(labels, ignore_index, whole.loss.class_weights);
  EmitHeads(call, program, plan, kept, whole, loss.Upstream());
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
                 Float("weight", "C").Optional(), NormalizersArgument()}},
      .options =
          {Reduction(), IgnoreIndex(), LabelSmoothing(), Normalize(), ArcMargin(), CosMargin(),
           LogitScale(), Softcap(),
           Number(
               "z_loss", 0, 0, 1e30,
               "Each row that is not ignored adds this times the square of its logits' logsumexp."),
           PrecisionOption(), MaxWorkspaceBytes(), ReturnNormalizers()},
      .returns =
          "float32: a scalar, or [...] unreduced, which without `weight` or smoothing is minus "
          "each label's log-probability. The mean divides by the weights of the labels that are "
          "not ignored. Extras: `sum` and `denominator` when reduced; `prediction`, int64 [...], "
          "the first largest logit of each row, or -1 if that is ignored; and `correct`, the "
          "number of rows "
          "where that is the label.",
      .advise = AdviseOnHead,
      .check = Check,
      .emit = Emit,
  };
}

}  // namespace lossd::server
