#include "server/ops/labels.h"
#include "server/ops/loss.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

void Advise(const std::vector<Operand>& operands, Violation& violation) {
  AdviseOnClassAxis(operands, violation);
  const Operand* input = FindNamed(operands, "input");
  const Operand* target = FindNamed(operands, "target");
  if (input != nullptr && target != nullptr && input->shape == target->shape &&
      violation.arguments.back() == "target") {
    violation.fix =
        "pass a label for each row, such as the argmax of 'target'; for probabilities, use kl_div.";
  }
}

void Emit(const BoundCall& call, Program& program) {
  const ClassAxes axes = SplitAtClasses(call["input"].shape);
  Loss loss(call, program, axes.rows);
  kernels::PickedLoss kernel = {
      .input = program.Floats("input"),
      .outer = axes.outer,
      .classes = axes.classes,
      .inner = axes.inner,
      .targets = SafeLabels(call, program, axes.classes, "input"),
      .class_weights = program.Floats("weight"),
      .ignore_index = call.options.Integer("ignore_index"),
      .losses = loss.Losses(),
      .grad_input = program.Gradient("input"),
  };
  loss.WeighTargets(kernel.targets, kernel.ignore_index, kernel.class_weights);
  kernel.upstream = loss.Upstream();
  if (call.WantsGradient("input"))
    program.Zero(kernel.grad_input.data, kernel.grad_input.type, call["input"].count());
  program.Launch(kernel);
  loss.Reduce(kernel.losses);
}

Form WithShapes(const std::string& input_dimensions, const std::string& target_dimensions) {
  return {Float("input", input_dimensions).Differentiable(), Index("target", target_dimensions),
          Float("weight", "C").Optional()};
}

}  // namespace

Op NllLossOp() {
  return {
      .name = "nll_loss",
      .summary =
          "Minus the log-probability in `input` of each row's class. `weight` scales each class.",
      .forms = {WithShapes("N,C,...", "N,..."), WithShapes("C", ""), WithShapes("C", "1")},
      .options = {Reduction(), IgnoreIndex()},
      .returns =
          "float32: a scalar, or [N,...] unreduced. The mean divides by the weights of the labels "
          "that are not ignored. Extras when reduced: `sum` and `denominator`.",
      .advise = Advise,
      .emit = Emit,
  };
}

}  // namespace lossd::server
