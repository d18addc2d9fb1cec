#include "server/framework/forms.h"
#include "server/framework/program.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

using kernels::Matrix;
using kernels::Product;

void Advise(const std::vector<Operand>& operands, Violation& violation) {
  AdviseOnTransposedWeight("input", "weight", operands, violation);
}

void Emit(const BoundCall& call, Program& program) {
  Shape shape = call["input"].shape;
  const int64_t inputs = shape.back();
  shape.pop_back();
  const int64_t rows = ElementCount(shape);
  const bool has_output_axis = call["weight"].shape.size() == 2;
  const int64_t outputs = has_output_axis ? call["weight"].shape[0] : 1;
  if (has_output_axis) shape.push_back(outputs);
  const bool bias_is_shared = call.Has("bias") && call["bias"].count() != outputs;

  const Matrix input = {program.Floats("input"), inputs, 1};
  const Matrix weight = {program.Floats("weight"), inputs, 1};
  if (const auto output = program.SkippableOutput(ResultType(input.values.type), shape)) {
    program.Launch(Product{input, Transposed(weight), rows, outputs, inputs, program.Floats("bias"),
                           bias_is_shared ? 0 : 1, *output});
  }
  if (call.wrt.empty()) return;

  const Matrix upstream = {program.GradOutput(ElementCount(shape)), outputs, 1};
  const auto gradient = [&](const char* name, Product product) {
    if (!call.WantsGradient(name)) return;
    product.out = program.Gradient(name);
    program.Launch(product);
  };
  gradient("input", {upstream, weight, rows, inputs, outputs});
  gradient("weight", {Transposed(upstream), input, outputs, inputs, rows});
  const Matrix ones = {{program.Constant(1.0F)}, 0, 0};
  gradient("bias", bias_is_shared
                       ? Product{ones, {upstream.values, 1, 1}, 1, 1, ElementCount(shape)}
                       : Product{ones, upstream, 1, outputs, rows});
}

Form WithShapes(const std::string& weight_dimensions, const std::string& bias_dimensions) {
  return {Float("input", "...,I").Differentiable(),
          Float("weight", weight_dimensions).Differentiable(),
          Float("bias", bias_dimensions).Optional().Differentiable()};
}

}  // namespace

Op LinearOp() {
  return {
      .name = "linear",
      .summary = "`input` times the transpose of `weight`, plus `bias`.",
      .forms = {WithShapes("O,I", "O"), WithShapes("O,I", "1"), WithShapes("O,I", ""),
                WithShapes("I", "")},
      .returns = "[...,O], or [...] for a 1-D `weight`, in the type of `input`.",
      .advise = Advise,
      .emit = Emit,
  };
}

}  // namespace lossd::server
