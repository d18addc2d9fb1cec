#include "server/ops/labels.h"

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace lossd::server {
namespace {

Violation ExplainLabel(const BadElement& bad, int64_t classes, int64_t ignore_index,
                       const std::string& source) {
  const int64_t label = bad.integer_at(bad.index);
  const std::string expected = absl::StrCat("in [0, ", classes, "), or ", ignore_index);
  return {
      .reason = reason::kIndexOutOfRange,
      .message = absl::StrCat(bad.where, " is ", bad.value, ", but ", source, " has ", classes,
                              " classes, so a label must be ", expected, " to be ignored."),
      .expected = expected,
      .fix = label == classes
                 ? "if the labels count from 1, subtract 1; else give " + source + " more classes."
                 : absl::StrCat("if ", bad.value, " marks padding, pass ignore_index=", bad.value,
                                "; else correct the label or the class count.")};
}

}  // namespace

OptionSpec IgnoreIndex() {
  return Integer("ignore_index", -100, "A label whose rows have no loss and no gradient.");
}

OptionSpec LabelSmoothing() {
  return Number("label_smoothing", 0, 0, 1,
                "The share of the target that is spread over all classes.");
}

ClassAxes SplitAtClasses(const Shape& input) {
  ClassAxes axes = {.rows = input};
  const bool batched = input.size() > 1;
  const auto class_axis = axes.rows.begin() + (batched ? 1 : 0);
  axes.outer = batched ? input[0] : 1;
  axes.classes = *class_axis;
  axes.inner = ElementCount({class_axis + 1, axes.rows.end()});
  axes.rows.erase(class_axis);
  return axes;
}

void AdviseOnClassAxis(const std::vector<Operand>& operands, Violation& violation) {
  const Operand* input = FindNamed(operands, "input");
  const Operand* target = FindNamed(operands, "target");
  if (input == nullptr || target == nullptr) return;
  const Shape& shape = input->shape;
  const std::string& blamed = violation.arguments.back();
  if (violation.reason == reason::kDTypeMismatch) return;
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

const int64_t* SafeLabels(const BoundCall& call, Program& program, int64_t classes,
                          const std::string& source) {
  const int64_t ignore_index = call.options.Integer("ignore_index");
  const int64_t* const labels = program.WidenIndices(
      "target", {.highest = classes - 1, .has_ignored = true, .ignored = ignore_index},
      [=](const BadElement& bad) {
        return ExplainLabel(bad, classes, ignore_index, Quote(source));
      });
  if (classes == 0) program.AwaitChecks();
  return labels;
}

}  // namespace lossd::server
