#include "server/framework/forms.h"
#include "server/ops/head.h"
#include "server/ops/labels.h"
#include "server/ops/loss.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

HeadNames Names() { return {"input", "linear_weight", "linear_bias"}; }

void Advise(const std::vector<Operand>& operands, Violation& violation) {
  AdviseOnTransposedWeight("input", "linear_weight", operands, violation);
  const Operand* weight = FindNamed(operands, "weight");
  if (FindNamed(operands, "linear_weight") == nullptr && weight != nullptr &&
      weight->shape.size() == 2) {
    violation.fix = "pass the head's matrix as 'linear_weight'; 'weight' scales each class's loss.";
  }
}

void Check(const BoundCall& call, Violations& violations) {
  ChunkPlan(call, {Names()}).Check(call, violations);
}

void Emit(const BoundCall& call, Program& program) {
  const ChunkPlan plan(call, {Names()});
  Loss loss(call, program, plan.row_shape());
  kernels::CrossEntropy whole = {
      .classes = plan.classes(),
      .targets = CheckedLabels(call, program, plan.classes(), "linear_weight"),
      .class_weights = program.Floats("weight"),
      .ignore_index = call.options.Integer("ignore_index"),
      .smoothing = static_cast<float>(call.options.Number("label_smoothing")),
      .losses = loss.Losses(),
      .correct = static_cast<int64_t*>(program.Extra("correct", DType::kInt64)),
  };
  auto* const predictions =
      static_cast<int64_t*>(program.Extra("prediction", DType::kInt64, plan.row_shape()));
  program.Zero(whole.correct, DType::kInt64, 1);
  loss.WeighTargets(whole.targets, whole.ignore_index, whole.class_weights);
  whole.upstream = loss.Upstream();

  const Head head(call, program, Names(), plan);
  plan.Launch(program, [=](Chunk chunk) {
    kernels::CrossEntropy part = whole;
    part.logits = {head.logits()};
    part.outer = chunk.rows;
    part.targets = From(whole.targets, chunk.first);
    part.upstream = From(whole.upstream, chunk.first);
    part.losses = From(whole.losses, chunk.first);
    part.grad_logits = head.grad_logits();
    const kernels::BestClasses best = {head.logits(), chunk.rows, whole.classes,
                                       From(predictions, chunk.first)};
    std::vector<Kernel> kernels = {head.Forward(chunk), best, part};
    head.Backward(chunk, whole.targets, whole.ignore_index, kernels);
    return kernels;
  });
  loss.Reduce(whole.losses);
}

}  // namespace

Op LinearCrossEntropyOp() {
  return {
      .name = "linear_cross_entropy",
      .summary =
          "`cross_entropy` of `linear(input, linear_weight, linear_bias)`, whose logits stay in "
          "float32 and never exist whole. `weight` scales each class.",
      .forms = {{Float("input", "...,H").Differentiable(),
                 Float("linear_weight", "C,H").Differentiable(), Index("target", "..."),
                 Float("linear_bias", "C").Optional().Differentiable(),
                 Float("weight", "C").Optional()}},
      .options = {Reduction(), IgnoreIndex(), LabelSmoothing(), MaxWorkspaceBytes()},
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
