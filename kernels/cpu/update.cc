#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row_sum.h"
#include "kernels/math/updates.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

// A sparse update waits on memory, for up to four arrays in each row.
constexpr int64_t kRowsAhead = 8;

void PrefetchRow(const Update& args, int64_t row) {
  const Slice slice = {row * args.width, args.width};
  Prefetch(args.weights, slice);
  if (args.master != nullptr) Prefetch(FloatsIn{args.master}, slice);
  if (args.first != nullptr) Prefetch(FloatsIn{args.first}, slice);
  if (args.second != nullptr)
    Prefetch(FloatsIn{args.second}, HasElementwiseSecond(args) ? slice : Slice{row, 1});
}

// A tile of the weights in float32. Masters are first made to agree with the stored weights.
float* ExactWeights(const Update& args, Slice slice) {
  if (args.master == nullptr) return static_cast<float*>(args.weights.data) + slice.start;
  const DType type = args.weights.type;
  float* const master = args.master + slice.start;
  uint16_t halves[kTile];
  Narrow(master, {halves, type}, {0, slice.count});
  TileReader readers[2];
  const float* const rounded = readers[0].Read(FloatsIn{halves, type}, {0, slice.count});
  const float* const stored = readers[1].Read(FloatsIn{args.weights.data, type}, slice);
  ForEachVector(slice.count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
    const Floats exact =
        ExactWeight(vector.Load(stored + i), vector.Load(master + i), vector.Load(rounded + i));
    vector.Store(Canonical(exact), master + i);
  });
  return master;
}

float SumOfSquares(const Update& args, const float* gradient, int64_t row) {
  return RowSum(args.width, [&](int64_t first, int64_t count) {
    const float* const weights = ExactWeights(args, {row * args.width + first, count});
    return TileSum(count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
      const Floats descent =
          Descent(args.rates, vector.Load(gradient + first + i), vector.Load(weights + i));
      return descent * descent;
    });
  });
}

LOSSD_INLINE void UpdateTile(const Update& args, const float* gradient, Slice slice,
                             float row_second) {
  float* const weights = ExactWeights(args, slice);
  float* const first = args.first != nullptr ? args.first + slice.start : nullptr;
  float* const second = HasElementwiseSecond(args) ? args.second + slice.start : nullptr;
  ForEachVector(slice.count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
    const Trained<Floats> next =
        Updated(args, vector.Load(gradient + i),
                {vector.Load(weights + i), first != nullptr ? vector.Load(first + i) : 0.0F,
                 second != nullptr ? vector.Load(second + i) : row_second});
    vector.Store(Canonical(next.weight), weights + i);
    if (first != nullptr) vector.Store(Canonical(next.first), first + i);
    if (second != nullptr) vector.Store(Canonical(next.second), second + i);
  });
  if (args.master != nullptr) Narrow(weights, args.weights, slice);
}

}  // namespace

void RunUpdate(const Update& args, Range rows) {
  const Update local = args;  // A copy, which the stores cannot alias.
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    if (local.rows != nullptr && i + kRowsAhead < rows.end)
      PrefetchRow(args, local.rows[i + kRowsAhead]);
    const int64_t row = RowOf(local, i);
    const float* const gradient = local.gradient + i * local.width;
    float row_second = 0.0F;
    if (local.rule == UpdateRule::kRowwiseAdagrad) {
      row_second = local.second[row] =
          AddMeanSquare(local.second[row], SumOfSquares(args, gradient, row), local.width);
    }
    ForEachTile(local.width, [&](int64_t first, int64_t count) LOSSD_LOOP_BODY {
      UpdateTile(local, gradient + first, {row * local.width + first, count}, row_second);
    });
  }
}

void RunAddRows(const AddRows& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* const in = args.in + row * args.width;
    float* const out = args.out + RowOf(args, row) * args.width;
    ForEachVector(args.width, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
      vector.Store(Canonical(vector.Load(out + i) + vector.Load(in + i)), out + i);
    });
  }
}

}  // namespace lossd::kernels::LOSSD_ISA
