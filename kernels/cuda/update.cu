// Sums of gradients, and the optimizers. No two threads write one element.

#include "kernels/cuda/quad_grid.cuh"
#include "kernels/cuda/row_sum.cuh"
#include "kernels/math/elements.h"
#include "kernels/math/updates.h"

namespace lossd::kernels::cuda {
namespace {

// Zeros for an optional array that is not there.
LOSSD_DEVICE Four<float> LoadFloats(const float* data, const Quad& quad) {
  return data == nullptr ? Four<float>{} : Widen(DType::kFloat32, Fetch({data}, quad));
}

// Four columns of a gradient's row `i`.
LOSSD_DEVICE Four<float> LoadGradient(const float* values, const RowTerms& terms, int64_t width,
                                      int64_t i, int64_t column) {
  if (terms.bounds == nullptr) return LoadFloats(values, QuadOfRow(i, column, width));
  const int64_t begin = terms.bounds[2 * i];
  const int64_t end = terms.bounds[2 * i + 1];
  Four<float> sums = {};
  for (int64_t j = begin; j < end; ++j) {
    const Four<float> upstream = LoadFloats(values, QuadOfRow(terms.places[j], column, width));
    const float factor = FactorOf(terms, j);
    ForEachOfFour([&](int c) { sums[c] = WithTerm(terms, sums[c], upstream[c], factor); });
  }
  if (terms.divide_by_frequency)
    ForEachOfFour([&](int c) { sums[c] /= static_cast<float>(end - begin); });
  return sums;
}

LOSSD_DEVICE Four<float> LoadWeights(const Update& args, const Quad& quad) {
  const DType type = args.weights.type;
  Four<float> weights = Widen(type, Fetch({args.weights.data, type}, quad));
  if (args.master == nullptr) return weights;
  const Four<float> masters = LoadFloats(args.master, quad);
  ForEachOfFour([&](int c) { weights[c] = ExactWeight(type, weights[c], masters[c]); });
  return weights;
}

__global__ void __launch_bounds__(kBlockThreads) AddEachRow(const AddRows args) {
  QuadLoop(args.count, args.width, [&](int64_t i, int64_t column) {
    const Four<float> terms = LoadGradient(args.in, args.terms, args.width, i, column);
    const Quad quad = QuadOfRow(RowOf(args, i), column, args.width);
    Four<float> sums = LoadFloats(args.out, quad);
    ForEachOfFour([&](int c) { sums[c] += terms[c]; });
    StoreQuad({args.out}, quad, sums);
  });
}

// The update that has row `i` of them all. It leaves in `i` the row of that update's gradient.
// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it is the kernel's own parameter.
LOSSD_DEVICE const Update& UpdateAt(const Update& args, int64_t& /*i*/) { return args; }

LOSSD_DEVICE Update UpdateAt(const UpdateList& args, int64_t& i) {
  const UpdateList::Part& part = PartAt(args, i);
  i -= part.first;
  return part.update;
}

// Those of the gradient, for its norm, and those of the descent, for row-wise Adagrad.
template <class Updates>
__global__ void __launch_bounds__(kBlockThreads) SquareRows(const Updates all) {
  WarpLoop(all.count, [&](int64_t i) {
    const Update& args = UpdateAt(all, i);
    const int64_t row = RowOf(args, i);
    const bool is_rowwise = args.rule == UpdateRule::kRowwiseAdagrad;
    WarpPairTree of_gradient;
    WarpPairTree of_descent;
    for (int64_t tile = 0; tile < args.width; tile += kTile) {
      const int64_t end = Least(args.width, tile + kTile);
      Four<float> gradient_lanes = {};
      Four<float> descent_lanes = {};
      for (int64_t column = tile + Lane() * kQuad; column < end; column += kSumLanes) {
        const Quad quad = QuadOfRow(row, column, args.width);
        const Four<float> gradient = LoadGradient(args.gradient, args.terms, args.width, i, column);
        const Four<float> weights =
            is_rowwise && args.rates.weight_decay != 0.0F ? LoadWeights(args, quad) : Four<float>{};
        ForEachOfFour([&](int c) {
          if (!quad.Has(c)) return;
          const float descent = Descent(args.rates, gradient[c], weights[c]);
          gradient_lanes[c] += gradient[c] * gradient[c];
          descent_lanes[c] += descent * descent;
        });
      }
      if (args.squares != nullptr) of_gradient.Add(FoldByHalves(gradient_lanes));
      if (is_rowwise) of_descent.Add(FoldByHalves(descent_lanes));
    }
    const float squares[] = {of_gradient.Total(), of_descent.Total()};
    if (Lane() != 0) return;
    Store({args.squares}, i, squares[0]);
    if (is_rowwise) args.second[row] = AddMeanSquare(args.second[row], squares[1], args.width);
  });
}

template <class Updates>
__global__ void __launch_bounds__(kBlockThreads) UpdateRows(const Updates all) {
  QuadLoop(all.count, all.width, [&](int64_t i, int64_t column) {
    const Update& args = UpdateAt(all, i);
    float* const seconds = HasElementwiseSecond(args) ? args.second : nullptr;
    const int64_t row = RowOf(args, i);
    const Quad quad = QuadOfRow(row, column, args.width);
    const Four<float> gradient = LoadGradient(args.gradient, args.terms, args.width, i, column);
    Four<float> first = LoadFloats(args.first, quad);
    Four<float> second = LoadFloats(seconds, quad);
    Four<float> weights = LoadWeights(args, quad);
    if (args.rule == UpdateRule::kRowwiseAdagrad) {
      const float shared = args.second[row];
      second = {shared, shared, shared, shared};
    }
    ForEachOfFour([&](int c) {
      const Trained<float> next = Updated(args, gradient[c], {weights[c], first[c], second[c]});
      weights[c] = next.weight;
      first[c] = next.first;
      second[c] = next.second;
    });
    StoreQuad(args.weights, quad, weights);
    StoreQuad({args.master}, quad, weights);
    StoreQuad({args.first}, quad, first);
    StoreQuad({seconds}, quad, second);
  });
}

template <class Updates>
cudaError_t LaunchUpdates(const Updates& all, bool has_squares, const LaunchContext& context) {
  if (has_squares || all.rule == UpdateRule::kRowwiseAdagrad)
    LOSSD_CUDA_TRY(Start(SquareRows<Updates>, WarpForEach(all.count, context), context, all));
  if (all.rule == UpdateRule::kNone) return cudaSuccess;
  return Start(UpdateRows<Updates>, ThreadForEachQuad(all.count, all.width, context), context, all);
}

}  // namespace

cudaError_t Launch(const AddRows& args, const LaunchContext& context) {
  return Start(AddEachRow, ThreadForEachQuad(args.count, args.width, context), context, args);
}

cudaError_t Launch(const Update& args, const LaunchContext& context) {
  return LaunchUpdates(args, args.squares != nullptr, context);
}

cudaError_t Launch(const UpdateList& args, const LaunchContext& context) {
  return LaunchUpdates(args, args.has_squares, context);
}

}  // namespace lossd::kernels::cuda
