#include "absl/strings/str_cat.h"
#include "server/ops/labels.h"
#include "server/ops/loss.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

void Advise(const std::vector<Operand>& operands, Violation& violation) {
  AdviseOnClassAxis(operands, violation);
  if (violation.reason != reason::kDTypeMismatch || violation.arguments.back() != "target") return;
  violation.fix = IsFloat(FindNamed(operands, "target")->dtype)
                      ? "convert the labels to int64. Floats are read as probabilities, which "
                        "need the shape of 'input'."
                      : "convert a one-hot 'target' to float32, or take its argmax for labels.";
}

void Check(const BoundCall& call, Violations& violations) {
  const int64_t ignore_index = call.options.Integer("ignore_index");
  if (IsFloat(call["target"].dtype) && ignore_index >= 0) {
    violations.push_back(BadOption("ignore_index", absl::StrCat(ignore_index),
                                   "left out when 'target' holds probabilities",
                                   "leave it out, and give that class a 'weight' of 0."));
  }
}

void Emit(const BoundCall& call, Program& program) {
  const ClassAxes axes = SplitAtClasses(call["input"].shape);
  kernels::CrossEntropy kernel = {
      .logits = program.Floats("input"),
      .outer = axes.outer,
      .classes = axes.classes,
      .inner = axes.inner,
      .class_weights = program.Floats("weight"),
      .ignore_index = call.options.Integer("ignore_index"),
      .smoothing = static_cast<float>(call.options.Number("label_smoothing")),
  };
  Loss loss(call, program, axes.rows);
  if (IsFloat(call["target"].dtype)) {
    kernel.probabilities = program.Floats("target");
    loss.SetDenominator(ElementCount(axes.rows));
  } else {
    kernel.targets = SafeLabels(call, program, kernel.classes, "input");
    kernel.correct = static_cast<int64_t*>(program.Extra("correct", DType::kInt64));
    program.Zero(kernel.correct, DType::kInt64, 1);
    loss.WeighTargets(kernel.targets, kernel.ignore_index, kernel.class_weights);
  }
  kernel.upstream = loss.Upstream();
  kernel.losses = loss.Losses();
  kernel.grad_logits = program.Gradient("input");
  kernel.grad_probabilities = program.Gradient("target");
  program.Launch(kernel);
  loss.Reduce(kernel.losses);
}

Form WithTarget(const std::string& input_dimensions, ArgumentSpec target) {
  return {Float("input", input_dimensions).Differentiable(), std::move(target),
          Float("weight", "C").Optional()};
}

}  // namespace

Op CrossEntropyOp() {
  return {
      .name = "cross_entropy",
      .summary =
          "Softmax cross entropy of the logits in `input`, against class indices or "
          "probabilities. `weight` scales each class.",
      .forms = {WithTarget("N,C,...", Index("target", "N,...")),
                WithTarget("N,C,...", Float("target", "N,C,...").Differentiable()),
                WithTarget("C", Index("target", "")), WithTarget("C", Index("target", "1")),
                WithTarget("C", Float("target", "C").Differentiable())},
      .options = {Reduction(), IgnoreIndex(), LabelSmoothing()},
      .returns =
          "float32: a scalar, or [N,...] unreduced. The mean divides by the weights of the "
          "labels that are not ignored, or for probabilities by the number of rows. Extras: "
          "`sum` and `denominator` when reduced; for labels, `correct`, the number of rows "
          "whose first largest logit is the label's.",
      .advise = Advise,
      .check = Check,
      .emit = Emit,
  };
}

}  // namespace lossd::server
