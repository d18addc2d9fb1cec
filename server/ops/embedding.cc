#include "server/ops/lookup.h"
#include "server/ops/registry.h"
#include "server/ops/table.h"

namespace lossd::server {
namespace {

void Emit(const BoundCall& call, Program& program) {
  const kernels::Lookup lookup = EmitLookup(call, program);
  Table table(call, program, lookup, /*has_bags=*/false);
  Shape shape = call["input"].shape;
  shape.push_back(lookup.width);
  if (const auto output = program.SkippableOutput(ResultType(lookup.table.type), shape)) {
    program.Launch(kernels::Gather{table.Fetch(), *output});
  }
  if (call.wrt.empty()) return;
  table.EmitGradient({.upstream = program.GradOutput(ElementCount(shape))}, lookup.count);
}

}  // namespace

Op EmbeddingOp() {
  return {
      .name = "embedding",
      .summary = "The row of `weight` for each index in `input`.",
      .forms = {{Index("input", "..."), Float("weight", "V,D").Differentiable().Shardable()}},
      .options = WithLookupOptions({}),
      .returns = "[...,D], in the type of `weight`.",
      .check = CheckLookup,
      .emit = Emit,
  };
}

}  // namespace lossd::server
