#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"
#include "kernels/math/row_losses.h"

namespace lossd::kernels::LOSSD_ISA {

void RunRowLoss(const RowLoss& args, Range rows) {
  WithFormula(args.formula, [&]<class Formula>(Formula /*formula*/) {
    for (int64_t index = rows.begin; index < rows.end; ++index) {
      Row<Formula::kInputs> row(OperandsOf(args, index));
      args.losses[index] = EvaluateRow<Formula>(args, index, row);
    }
  });
}

}  // namespace lossd::kernels::LOSSD_ISA
