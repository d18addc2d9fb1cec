#include "kernels/cpu/gradient_reader.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row_sum.h"
#include "kernels/math/updates.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

// A sparse update waits on memory, for up to four arrays in each row.
constexpr int64_t kRowsAhead = 8;
constexpr int64_t kMostTogether = 8;

LOSSD_INLINE void PrefetchRow(const Update& args, int64_t row) {
  const Slice slice = {row * args.width, args.width};
  if (args.second != nullptr)
    Prefetch<Cache::kL1>(FloatsIn{args.second}, HasElementwiseSecond(args) ? slice : Slice{row, 1});
  Prefetch<Cache::kL1>(args.weights, slice);
  if (args.master != nullptr) Prefetch<Cache::kL1>(FloatsIn{args.master}, slice);
  if (args.first != nullptr) Prefetch<Cache::kL1>(FloatsIn{args.first}, slice);
}

void MakeMastersAgree(FloatsIn weights, Slice slice, float* master) {
  uint16_t halves[kTile];
  Narrow(master, {halves, weights.type}, {0, slice.count});
  TileReader readers[2];
  const float* const rounded = readers[0].Read(FloatsIn{halves, weights.type}, {0, slice.count});
  const float* const stored = readers[1].Read(weights, slice);
  ForEachVector(slice.count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
    const Floats exact =
        ExactWeight(vector.Load(stored + i), vector.Load(master + i), vector.Load(rounded + i));
    vector.Store(Canonical(exact), master + i);
  });
}

// A tile of the weights in float32.
LOSSD_INLINE float* ExactWeights(const Update& args, Slice slice) {
  if (args.master == nullptr) return static_cast<float*>(args.weights.data) + slice.start;
  MakeMastersAgree({args.weights.data, args.weights.type}, slice, args.master + slice.start);
  return args.master + slice.start;
}

// Of a row whose tiles have the values that tile(first, count) loads.
template <class Tile>
LOSSD_INLINE float SumOfSquares(int64_t width, Tile tile) {
  const auto squares = [&](int64_t first, int64_t count) LOSSD_LOOP_BODY {
    return [load = tile(first, count)](int64_t i, auto vector) LOSSD_LOOP_BODY {
      const Floats value = load(i, vector);
      return value * value;
    };
  };
  if (width <= kSumLanes) return NarrowSum(width, squares(0, width));
  return RowSum(width, [&](int64_t first, int64_t count)
                           LOSSD_LOOP_BODY { return TileSum(count, squares(first, count)); });
}

// Here, read(first, count) gives a tile of the gradient's row.
template <class Read>
LOSSD_INLINE float SquaresOfGradient(int64_t width, Read read) {
  return SumOfSquares(width, [&](int64_t first, int64_t count) LOSSD_LOOP_BODY {
    const float* const gradient = read(first, count);
    return [=](int64_t i, auto vector) LOSSD_LOOP_BODY { return vector.Load(gradient + i); };
  });
}

template <class Read>
LOSSD_INLINE float SquaresOfDescent(const Update& args, int64_t row, Read read) {
  return SumOfSquares(args.width, [&](int64_t first, int64_t count) LOSSD_LOOP_BODY {
    const float* const gradient = read(first, count);
    const float* const weights = ExactWeights(args, {row * args.width + first, count});
    return [=, &args](int64_t i, auto vector) LOSSD_LOOP_BODY {
      return Descent(args.rates, vector.Load(gradient + i), vector.Load(weights + i));
    };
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

// A row's work is one long chain, from its sum to a root and a quotient. So several rows go through
// each stage together, and their chains overlap. `args` is a copy, which the stores cannot alias.
template <UpdateRule kRule, int64_t kWidth = 0>
void UpdateRows(Update args, Range rows) {
  args.rule = kRule;
  if constexpr (kWidth > 0) {
    args.width = kWidth;
    args.master = args.first = nullptr;
    args.weights.type = DType::kFloat32;
  }
  alignas(kCacheLine) float buffer[kTile];
  const GradientReader gradient(args.gradient, args.terms, args.width, rows, buffer);
  const int64_t together = Least(gradient.room(), kMostTogether);
  const bool descent_is_gradient = args.rates.scale == 1.0F && args.rates.weight_decay == 0.0F;
  for (int64_t start = rows.begin; start < rows.end; start += together) {
    const auto for_each_row = [&](auto stage) LOSSD_LOOP_BODY {
      for (int64_t i = start; i < Least(start + together, rows.end); ++i) {
        stage(i, [&](int64_t first, int64_t count)
                     LOSSD_LOOP_BODY { return gradient.Read(i, i - start, first, count); });
      }
    };
    float seconds[kMostTogether] = {};
    for_each_row([&](int64_t i, auto /*read*/) LOSSD_LOOP_BODY {
      if (kRule != UpdateRule::kNone && args.rows != nullptr && i + kRowsAhead < rows.end)
        PrefetchRow(args, args.rows[i + kRowsAhead]);
      gradient.Hold(i, i - start);
    });
    for_each_row([&](int64_t i, auto read) LOSSD_LOOP_BODY {
      float squares = 0;
      if (args.squares != nullptr)
        args.squares[i] = squares = Canonical(SquaresOfGradient(args.width, read));
      if (kRule != UpdateRule::kRowwiseAdagrad) return;
      const int64_t row = RowOf(args, i);
      if (args.squares == nullptr || !descent_is_gradient)
        squares = SquaresOfDescent(args, row, read);
      seconds[i - start] = args.second[row] = AddMeanSquare(args.second[row], squares, args.width);
    });
    if (kRule == UpdateRule::kNone) continue;
    for_each_row([&](int64_t i, auto read) LOSSD_LOOP_BODY {
      ForEachTile(args.width, [&](int64_t first, int64_t count) LOSSD_LOOP_BODY {
        UpdateTile(args, read(first, count), {RowOf(args, i) * args.width + first, count},
                   seconds[i - start]);
      });
    });
  }
}

// Tables' usual widths get code of their own, which halves the instructions for a row.
template <int64_t kWidth = 256>
void UpdateRowwise(const Update& args, Range rows) {
  if (args.width == kWidth && args.master == nullptr)
    return UpdateRows<UpdateRule::kRowwiseAdagrad, kWidth>(args, rows);
  if constexpr (kWidth > 16) return UpdateRowwise<kWidth / 2>(args, rows);
  UpdateRows<UpdateRule::kRowwiseAdagrad>(args, rows);
}

}  // namespace

void RunUpdate(const Update& args, Range rows) {
  switch (args.rule) {
    case UpdateRule::kSgd:
      return UpdateRows<UpdateRule::kSgd>(args, rows);
    case UpdateRule::kAdagrad:
      return UpdateRows<UpdateRule::kAdagrad>(args, rows);
    case UpdateRule::kRowwiseAdagrad:
      return UpdateRowwise(args, rows);
    case UpdateRule::kAdamW:
      return UpdateRows<UpdateRule::kAdamW>(args, rows);
    case UpdateRule::kNone:
      return UpdateRows<UpdateRule::kNone>(args, rows);
  }
}

void RunAddRows(const AddRows& args, Range rows) {
  alignas(kCacheLine) float buffer[kTile];
  const GradientReader reader(args.in, args.terms, args.width, rows, buffer);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    reader.Hold(row, 0);
    float* const whole = args.out + RowOf(args, row) * args.width;
    ForEachTile(args.width, [&](int64_t first, int64_t count) LOSSD_LOOP_BODY {
      const float* const in = reader.Read(row, 0, first, count);
      float* const out = whole + first;
      ForEachVector(count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
        vector.Store(Canonical(vector.Load(out + i) + vector.Load(in + i)), out + i);
      });
    });
  }
}

}  // namespace lossd::kernels::LOSSD_ISA
