#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row.h"
#include "kernels/math/row_losses.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

// For the norm of a table's gradient.
void MeasureNarrowRows(const RowLoss& args, Range rows) {
  const int64_t width = args.width;
  TileReader reader;
  for (int64_t index = rows.begin; index < rows.end; ++index) {
    const float* const row = reader.Read(args.inputs[0], {index * width, width});
    args.losses[index] = Canonical(NarrowSum(width, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
      return vector.Load(row + i) * vector.Load(row + i);
    }));
  }
}

}  // namespace

void RunRowLoss(const RowLoss& args, Range rows) {
  if (args.formula == RowFormula::kSquaredLength && args.pairs_of == 0 && args.width <= kSumLanes &&
      args.losses != nullptr)
    return MeasureNarrowRows(args, rows);
  WithFormula(args.formula, [&]<class Formula>(Formula /*formula*/) {
    for (int64_t index = rows.begin; index < rows.end; ++index) {
      Row<Formula::kInputs> row(OperandsOf(args, index));
      const float loss = EvaluateRow<Formula>(args, index, row);
      if (args.losses != nullptr) args.losses[index] = loss;
    }
  });
}

}  // namespace lossd::kernels::LOSSD_ISA
