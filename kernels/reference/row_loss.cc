#include "kernels/math/row_losses.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/row.h"

namespace lossd::kernels::reference {

void RunRowLoss(const RowLoss& args, Range rows) {
  WithFormula(args.formula, [&]<class Formula>(Formula /*formula*/) {
    for (int64_t index = rows.begin; index < rows.end; ++index) {
      const Row<Formula::kInputs> row(OperandsOf(args, index));
      const float loss = EvaluateRow<Formula>(args, index, row);
      if (args.losses != nullptr) args.losses[index] = loss;
    }
  });
}

}  // namespace lossd::kernels::reference
