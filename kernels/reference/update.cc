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

float ElementOf(const float* values, const RowTerms& terms, int64_t width, int64_t i,
                int64_t column) {
  if (terms.bounds == nullptr) return values[i * width + column];
  const Range own = {terms.bounds[2 * i], terms.bounds[2 * i + 1]};
  float sum = 0.0F;
  for (int64_t j = own.begin; j < own.end; ++j)
    sum = WithTerm(terms, sum, values[terms.places[j] * width + column], FactorOf(terms, j));
  return terms.divide_by_frequency ? sum / static_cast<float>(own.end - own.begin) : sum;
}

void UpdateRow(const Update& args, int64_t place) {
  const auto gradient = [&](int64_t column) {
    return ElementOf(args.gradient, args.terms, args.width, place, column);
  };
  const auto square = [&](int64_t column) { return gradient(column) * gradient(column); };
  if (args.squares != nullptr)
    args.squares[place] = Canonical(reference::RowSum(args.width, square));
  if (args.rule == UpdateRule::kNone) return;
  const int64_t row = RowOf(args, place);
  const int64_t start = row * args.width;
  float row_second = 0.0F;
  if (args.rule == UpdateRule::kRowwiseAdagrad) {
    const float squares = reference::RowSum(args.width, [&](int64_t column) {
      const float descent = Descent(args.rates, gradient(column), WeightAt(args, start + column));
      return descent * descent;
    });
    row_second = args.second[row] = AddMeanSquare(args.second[row], squares, args.width);
  }
  for (int64_t column = 0; column < args.width; ++column) {
    const int64_t i = start + column;
    const Trained<float> next =
        Updated(args, gradient(column),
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
  for (int64_t i = rows.begin; i < rows.end; ++i) UpdateRow(args, i);
}

void reference::RunAddRows(const AddRows& args, Range rows) {
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    float* const out = args.out + RowOf(args, i) * args.width;
    for (int64_t column = 0; column < args.width; ++column) {
      out[column] = Canonical(out[column] + ElementOf(args.in, args.terms, args.width, i, column));
    }
  }
}

void Run(const UpdateList& args, Range rows, const HostKernels& kernels) {
  while (rows.begin < rows.end) {
    const auto& [first, update] = PartAt(args, rows.begin);
    const int64_t end = Least(rows.end, first + update.count);
    kernels.update(update, {rows.begin - first, end - first});
    rows.begin = end;
  }
}

}  // namespace lossd::kernels
