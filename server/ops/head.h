// A loss of linear layers whose logits never exist whole. For each chunk of rows:
//
//   1. each shard makes its blocks' logits, and summarises them;
//   2. each merges all the summaries, and turns its blocks' logits into gradients;
//   3. home adds up the input's gradient.
//
// A backward call that is given the forward call's normalizers needs no summaries.

#ifndef LOSSD_SERVER_OPS_HEAD_H_
#define LOSSD_SERVER_OPS_HEAD_H_

#include "server/ops/head_plan.h"

namespace lossd::server {

// The argument and the option by which normalizers pass from a forward call to a backward one.
ArgumentSpec NormalizersArgument(kernels::HeadFormula formula);
OptionSpec ReturnNormalizers();

// Of every row, at home. Addresses are null while a plan is sized, so flags say what is there.
struct HeadInputs {
  kernels::MergeBlocks whole;
  kernels::Upstream upstream;
  bool has_targets = false;
  bool has_class_weights = false;
};

void EmitHeads(const BoundCall& call, Program& program, const HeadPlan& plan, HeadInputs inputs);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_HEAD_H_
