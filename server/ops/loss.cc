#include "server/ops/loss.h"

#include "kernels/math/lane.h"

namespace lossd::server {
namespace {

int64_t TilesOf(int64_t count) { return kernels::CeilDiv(count, kernels::kTile); }

}  // namespace

OptionSpec Reduction(std::vector<std::string> choices) {
  return Choice("reduction", "mean", std::move(choices), "How the losses are combined.");
}

Loss::Loss(const BoundCall& call, Program& program, const Shape& shape)
    : call_(call),
      program_(program),
      reduction_(call.options.Choice("reduction")),
      count_(ElementCount(shape)),
      output_(static_cast<float*>(
          program.Output(DType::kFloat32, is_reduced() ? Shape{} : shape).data)) {
  if (!is_reduced()) return;
  sum_ = static_cast<float*>(program.Extra("sum", DType::kFloat32));
  denominator_ = static_cast<float*>(program.Extra("denominator", DType::kFloat32));
}

void Loss::SetDenominator(int64_t count) {
  if (is_reduced()) program_.Fill(denominator_, 1, static_cast<float>(count));
}

void Loss::SumDenominator(const float* weights) {
  if (is_reduced())
    program_.Launch(kernels::SumTree{SumTiles(weights), TilesOf(count_), denominator_});
}

void Loss::Reduce(const float* losses) {
  if (is_reduced()) ReduceTiles(SumTiles(losses));
}

kernels::Upstream Loss::Upstream() {
  if (call_.wrt.empty()) return {};
  const kernels::FloatsIn grad_output = program_.GradOutput(1);
  if (!is_reduced()) return {grad_output, /*per_loss=*/call_.Has(kGradOutput)};
  if (reduction_ == "sum") return {grad_output};
  auto* const share = program_.Workspace<float>(1);
  program_.Launch(kernels::Average{grad_output, denominator_, share});
  return {{share}};
}

void Loss::ReduceTiles(const float* tile_sums) {
  program_.Launch(kernels::SumTree{tile_sums, TilesOf(count_), sum_});
  const float* const divisor = reduction_ == "sum" ? program_.Constant(1.0F) : denominator_;
  program_.Launch(kernels::Average{{sum_}, divisor, output_});
}

const float* Loss::SumTiles(const float* values) {
  auto* const tile_sums = program_.Workspace<float>(TilesOf(count_));
  program_.Launch(kernels::SumTiles{values, count_, tile_sums});
  return tile_sums;
}

void EmitElementwiseLoss(const BoundCall& call, Program& program, kernels::Formula formula,
                         int64_t denominator, Program::Explain refusal) {
  const Operand& input = call["input"];
  Loss loss(call, program, input.shape);
  loss.SetDenominator(denominator);
  const kernels::ElementwiseLoss kernel = {
      .formula = formula,
      .input = program.Floats("input"),
      .target = program.Floats("target"),
      .count = input.count(),
      .upstream = loss.Upstream(),
      .losses = loss.unreduced(),
      .tile_sums = loss.is_reduced() ? program.Workspace<float>(TilesOf(input.count())) : nullptr,
      .grad_input = program.Gradient("input"),
      .grad_target = program.Gradient("target"),
      .first_bad = program.NewCheck("target", std::move(refusal)),
  };
  program.Launch(kernel);
  if (loss.is_reduced()) loss.ReduceTiles(kernel.tile_sums);
}

}  // namespace lossd::server
