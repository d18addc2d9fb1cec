#include "kernels/math/bags.h"
#include "kernels/math/elements.h"
#include "kernels/math/updates.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/row_sum.h"

namespace lossd::kernels {
namespace {

float WeightAt(const Update& args, int64_t element) {
  const float stored = Load(FloatsIn{args.weights.data, args.weights.type}, element);
  return args.master == nullptr ? stored
                                : ExactWeight(args.weights.type, stored, args.master[element]);
}

void UpdateRow(const Update& args, const float* gradient, int64_t row) {
  const int64_t start = row * args.width;
  float row_second = 0.0F;
  if (args.rule == UpdateRule::kRowwiseAdagrad) {
    const float squares = reference::RowSum(args.width, [&](int64_t column) {
      const float descent = Descent(args.rates, gradient[column], WeightAt(args, start + column));
      return descent * descent;
    });
    row_second = args.second[row] = AddMeanSquare(args.second[row], squares, args.width);
  }
  for (int64_t column = 0; column < args.width; ++column) {
    const int64_t i = start + column;
    const Trained<float> next =
        Updated(args, gradient[column],
                {WeightAt(args, i), args.first != nullptr ? args.first[i] : 0.0F,
                 HasElementwiseSecond(args) ? args.second[i] : row_second});
    Store(args.weights, i, next.weight);
    Store({args.master}, i, next.weight);
    Store({args.first}, i, next.first);
    if (HasElementwiseSecond(args)) Store({args.second}, i, next.second);
  }
}

}  // namespace

void reference::RunUpdate(const Update& args, Range rows) {
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    UpdateRow(args, args.gradient + i * args.width, RowOf(args, i));
  }
}

void reference::RunAddRows(const AddRows& args, Range rows) {
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    float* const out = args.out + RowOf(args, i) * args.width;
    for (int64_t column = 0; column < args.width; ++column) {
      out[column] = Canonical(out[column] + args.in[i * args.width + column]);
    }
  }
}

void Run(const DistinctRows& args) {
  int64_t found = 0;
  for (int64_t i = 0; i < args.lookup.count; ++i) {
    args.slots[i] = found;
    if (StartsSegment(args, i)) args.rows[found++] = SortedRow(args, i);
  }
  args.slots[args.lookup.count] = *args.found = found;
}

}  // namespace lossd::kernels
