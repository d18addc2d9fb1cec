#include "kernels/math/head_losses.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/row.h"

namespace lossd::kernels {
namespace {

template <class Args>
void RunRows(const Args& args, Range rows) {
  WithFormula(args, [&]<class Formula>(Formula /*formula*/) {
    for (int64_t index = rows.begin; index < rows.end; ++index)
      RunRow<Formula, reference::Row<Formula::kInputs>>(args, index);
  });
}

}  // namespace

void reference::RunSummarizeBlock(const SummarizeBlock& args, Range rows) { RunRows(args, rows); }

void reference::RunBlockGradient(const BlockGradient& args, Range rows) { RunRows(args, rows); }

void Run(const MergeBlocks& args, Range rows) {
  int64_t correct = 0;
  WithFormula(args.loss, [&]<class Formula>(Formula /*formula*/) {
    for (int64_t index = rows.begin; index < rows.end; ++index) {
      if (MergeRow<Formula, PairTree>(args, index)) ++correct;
    }
  });
  if (args.correct != nullptr) AddCount(args.correct, correct);
}

}  // namespace lossd::kernels
