// Sums of gradients, and the optimizers. No two threads write one element.

#include "kernels/cuda/quad_grid.cuh"
#include "kernels/cuda/row_sum.cuh"
#include "kernels/math/updates.h"

namespace lossd::kernels::cuda {
namespace {

// Zeros for an optional array that is not there.
LOSSD_DEVICE Four<float> LoadFloats(const float* data, const Quad& quad) {
  return data == nullptr ? Four<float>{} : Widen(DType::kFloat32, Fetch({data}, quad));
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
    const Four<float> terms = LoadFloats(args.in, QuadOfRow(i, column, args.width));
    const Quad quad = QuadOfRow(RowOf(args, i), column, args.width);
    Four<float> sums = LoadFloats(args.out, quad);
    ForEachOfFour([&](int c) { sums[c] += terms[c]; });
    StoreQuad({args.out}, quad, sums);
  });
}

__global__ void __launch_bounds__(kBlockThreads) AddMeanSquares(const Update args) {
  WarpLoop(args.count, [&](int64_t i) {
    const int64_t row = RowOf(args, i);
    WarpPairTree tree;
    for (int64_t tile = 0; tile < args.width; tile += kTile) {
      const int64_t end = Least(args.width, tile + kTile);
      Four<float> lanes = {};
      for (int64_t column = tile + Lane() * kQuad; column < end; column += kSumLanes) {
        const Quad quad = QuadOfRow(row, column, args.width);
        const Four<float> gradient = LoadFloats(args.gradient, QuadOfRow(i, column, args.width));
        const Four<float> weights =
            args.rates.weight_decay == 0.0F ? Four<float>{} : LoadWeights(args, quad);
        ForEachOfFour([&](int c) {
          const float descent = Descent(args.rates, gradient[c], weights[c]);
          if (quad.Has(c)) lanes[c] += descent * descent;
        });
      }
      tree.Add(FoldByHalves(lanes));
    }
    const float squares = tree.Total();
    if (Lane() == 0) args.second[row] = AddMeanSquare(args.second[row], squares, args.width);
  });
}

__global__ void __launch_bounds__(kBlockThreads) UpdateRows(const Update args) {
  float* const seconds = HasElementwiseSecond(args) ? args.second : nullptr;
  QuadLoop(args.count, args.width, [&](int64_t i, int64_t column) {
    const int64_t row = RowOf(args, i);
    const Quad quad = QuadOfRow(row, column, args.width);
    const Four<float> gradient = LoadFloats(args.gradient, QuadOfRow(i, column, args.width));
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

}  // namespace

cudaError_t Launch(const AddRows& args, const LaunchContext& context) {
  return Start(AddEachRow, ThreadForEachQuad(args.count, args.width, context), context, args);
}

cudaError_t Launch(const Update& args, const LaunchContext& context) {
  if (args.rule == UpdateRule::kRowwiseAdagrad) {
    LOSSD_CUDA_TRY(Start(AddMeanSquares, WarpForEach(args.count, context), context, args));
  }
  return Start(UpdateRows, ThreadForEachQuad(args.count, args.width, context), context, args);
}

}  // namespace lossd::kernels::cuda
