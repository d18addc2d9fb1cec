// A loss of linear layers whose logits never exist whole. For each chunk of rows:
//
//   1. each shard makes its blocks' logits, and summarises them;
//   2. each merges all the summaries, and turns its blocks' logits into gradients;
//   3. home adds up the input's gradient.
//
// A backward call that is given the forward call's normalizers needs no summaries. A mixture needs
// two rounds of them.

#ifndef LOSSD_SERVER_OPS_HEAD_H_
#define LOSSD_SERVER_OPS_HEAD_H_

#include "server/ops/head_plan.h"

namespace lossd::server {

// The argument and the option by which normalizers pass from a forward call to a backward one.
ArgumentSpec NormalizersArgument();
OptionSpec ReturnNormalizers();

// `whole` has the formula's options, and what it reads and writes for every row, at home. An
// ignored row gets the loss 0 and the prediction -1.
void EmitHeads(const BoundCall& call, Program& program, const HeadPlan& plan, const KeptRows& kept,
               kernels::MergeBlocks whole, kernels::Upstream upstream);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_HEAD_H_
