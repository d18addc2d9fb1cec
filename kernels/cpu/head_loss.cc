#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"
#include "kernels/math/head_losses.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

template <class Args>
void RunRows(const Args& args, Range rows) {
  WithFormula(args, [&]<class Formula>(Formula /*formula*/) {
    for (int64_t index = rows.begin; index < rows.end; ++index)
      RunRow<Formula, Row<Formula::kInputs>>(args, index);
  });
}

}  // namespace

void RunSummarizeBlock(const SummarizeBlock& args, Range rows) { RunRows(args, rows); }

void RunBlockGradient(const BlockGradient& args, Range rows) { RunRows(args, rows); }

}  // namespace lossd::kernels::LOSSD_ISA
