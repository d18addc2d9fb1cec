#include "absl/strings/str_cat.h"
#include "server/ops/loss.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

void Advise(const std::vector<Operand>& operands, Violation& violation) {
  const Operand* input = FindNamed(operands, "input");
  const Operand* target = FindNamed(operands, "target");
  if (input == nullptr || target == nullptr) return;
  const Shape& shape = input->shape;
  const std::string& blamed = violation.arguments.back();
  if (violation.reason == reason::kDTypeMismatch) {
    if (blamed != "target") return;
    violation.fix = IsFloat(target->dtype)
                        ? "convert the labels to int64. Floats are read as probabilities, which "
                          "need the shape of 'input'."
                        : "convert a one-hot 'target' to float32, or take its argmax for labels.";
    return;
  }
  if (shape.size() < 2) return;
  const Shape leading(shape.begin(), shape.end() - 1);
  const Operand* weight = FindNamed(operands, "weight");
  const bool weight_fits_last_axis = weight != nullptr && weight->shape == Shape{shape.back()};
  if (shape.size() > 2 &&
      (target->shape == leading || (target->shape == shape && weight_fits_last_axis))) {
    violation.fix = absl::StrCat(
        "the class axis of 'input' looks to be last, but must be axis 1: reshape 'input' to [",
        ElementCount(leading), ",", shape.back(), "], and flatten 'target' to match.");
  } else if (blamed == "target" && shape.size() == 2 && target->shape == Shape{shape[1]}) {
    violation.fix = "if 'input' is [C,N], transpose it; else give 'target' a label for each row.";
  } else if (blamed == "target" && IsFloat(target->dtype) && target->shape == Shape{shape[0], 1}) {
    violation.fix = "if 'target' holds labels, squeeze it and convert it to int64.";
  }
}

void Check(const BoundCall& call, Violations& violations) {
  const int64_t ignore_index = call.options.Integer("ignore_index");
  if (IsFloat(call["target"].dtype) && ignore_index >= 0) {
    violations.push_back(BadOption("ignore_index", absl::StrCat(ignore_index),
                                   "left out when 'target' holds probabilities",
                                   "leave it out, and give that class a 'weight' of 0."));
  }
}

Violation ExplainLabel(const BadElement& bad, int64_t classes, int64_t ignore_index) {
  const int64_t label = bad.integer_at(bad.index);
  const std::string expected = absl::StrCat("in [0, ", classes, "), or ", ignore_index);
  return {.reason = reason::kIndexOutOfRange,
          .message = absl::StrCat(bad.where, " is ", bad.value, ", but 'input' has ", classes,
                                  " classes, so a label must be ", expected, " to be ignored."),
          .expected = expected,
          .fix = label == classes
                     ? "if the labels count from 1, subtract 1; else give 'input' more classes."
                     : absl::StrCat("if ", bad.value, " marks padding, pass ignore_index=",
                                    bad.value, "; else correct the label or the class count.")};
}

const int64_t* CheckedLabels(const BoundCall& call, Program& program, int64_t classes) {
  const int64_t ignore_index = call.options.Integer("ignore_index");
  const int64_t count = call["target"].count();
  const kernels::WidenIndices widen = {
      .in = program.Indices("target"),
      .count = count,
      .highest = classes - 1,
      .has_ignored = true,
      .ignored = ignore_index,
      .out = program.Workspace<int64_t>(count),
      .first_bad = program.NewCheck(
          "target",
          [=](const BadElement& bad) { return ExplainLabel(bad, classes, ignore_index); }),
  };
  program.Launch(widen);
  program.AwaitChecks();
  return widen.out;
}

void Emit(const BoundCall& call, Program& program) {
  Shape row_shape = call["input"].shape;
  const bool batched = row_shape.size() > 1;
  const auto class_axis = row_shape.begin() + (batched ? 1 : 0);
  kernels::CrossEntropy kernel = {
      .logits = program.Floats("input"),
      .outer = batched ? row_shape[0] : 1,
      .classes = *class_axis,
      .inner = ElementCount({class_axis + 1, row_shape.end()}),
      .class_weights = program.Floats("weight"),
      .ignore_index = call.options.Integer("ignore_index"),
      .smoothing = static_cast<float>(call.options.Number("label_smoothing")),
  };
  row_shape.erase(class_axis);
  const int64_t rows = ElementCount(row_shape);

  Loss loss(call, program, row_shape);
  if (IsFloat(call["target"].dtype)) {
    kernel.probabilities = program.Floats("target");
    loss.SetDenominator(rows);
  } else {
    kernel.targets = CheckedLabels(call, program, kernel.classes);
    kernel.correct = static_cast<int64_t*>(program.Extra("correct", DType::kInt64));
    program.Zero(kernel.correct, DType::kInt64, 1);
    if (loss.is_reduced()) {
      auto* const weights = program.Workspace<float>(rows);
      program.Launch(kernels::TargetWeights{kernel.targets, rows, kernel.ignore_index,
                                            kernel.class_weights, weights});
      loss.SumDenominator(weights);
    }
  }
  kernel.upstream = loss.Upstream();
  kernel.losses = loss.is_reduced() ? program.Workspace<float>(rows) : loss.unreduced();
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
      .options = {Reduction(),
                  Integer("ignore_index", -100, "A label whose rows have no loss and no gradient."),
                  Number("label_smoothing", 0, 0, 1,
                         "The share of the target that is spread over all classes.")},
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
