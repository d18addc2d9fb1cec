// A warp for each tile. It takes a few quads at a time, so that many warps fit a multiprocessor.

#include "kernels/cuda/row_sum.cuh"
#include "kernels/math/elements.h"
#include "kernels/math/elementwise_losses.h"

namespace lossd::kernels::cuda {
namespace {

constexpr int kQuadsInFlight = 2;

struct Operands {
  Quad quad;
  Fetched input;
  Fetched target;
  Fetched upstream;
};

LOSSD_DEVICE Operands FetchOperands(const ElementwiseLoss& args, int64_t first) {
  const Quad quad = QuadAt(first, args.count - first);
  return {quad, Fetch(args.input, quad), Fetch(args.target, quad),
          args.upstream.per_loss ? Fetch(args.upstream.values, quad) : Fetched{}};
}

// A broadcast tensor is small, and comes from the cache.
LOSSD_DEVICE Four<float> LoadQuad(const Broadcast& in, const Quad& quad, int64_t total) {
  if (IsWhole(in, total)) return Widen(in.values.type, Fetch(in.values, quad));
  Four<float> values = {};
#pragma unroll 1
  for (int c = 0; c < kQuad; ++c) {
    // Shifted in, since an index that is not a constant would put the four in local memory.
    values = {values[1], values[2], values[3],
              quad.Has(c) ? Load(in.values, IndexOf(in, quad.start + c)) : 0.0F};
  }
  return values;
}

// Writes a quad's results, and adds its losses to `lanes`.
template <class Loss>
LOSSD_DEVICE void Evaluate(const ElementwiseLoss& args, const Operands& operands,
                           float shared_upstream, Four<float>& lanes) {
  const Quad& quad = operands.quad;
  const Four<float> input = Widen(args.input.type, operands.input);
  const Four<float> target = Widen(args.target.type, operands.target);
  const Four<float> upstream = Widen(args.upstream.values.type, operands.upstream);
  Four<float> parameters = {args.parameter, args.parameter, args.parameter, args.parameter};
  if (args.parameters.values.data != nullptr)
    parameters = LoadQuad(args.parameters, quad, args.count);
  const bool has_weights = args.weights.values.data != nullptr;
  const Four<float> weights =
      has_weights ? LoadQuad(args.weights, quad, args.count) : Four<float>{};
  LossTerms<Four<float>> results;
  ForEachOfFour([&](int c) {
    if (quad.Has(c) && Loss::Refuses(target[c])) LowerTo(args.first_bad, quad.start + c);
    const float own_upstream = args.upstream.per_loss ? upstream[c] : shared_upstream;
    LossTerms<float> terms =
        Loss::Evaluate(input[c], target[c], has_weights ? 1.0F : own_upstream, parameters[c]);
    if (has_weights) terms = Weighted(terms, weights[c], own_upstream);
    results.loss[c] = terms.loss;
    results.grad_input[c] = terms.grad_input;
    results.grad_target[c] = terms.grad_target;
    if (quad.Has(c)) lanes[c] += terms.loss;
  });
  StoreQuad({args.losses}, quad, results.loss);
  StoreQuad(args.grad_input, quad, results.grad_input);
  StoreQuad(args.grad_target, quad, results.grad_target);
}

template <class Loss>
__global__ void __launch_bounds__(kBlockThreads, 5)
    EvaluateTiles(const __grid_constant__ ElementwiseLoss args) {
  const float shared_upstream = args.upstream.per_loss ? 0.0F : Load(args.upstream, 0);
  WarpLoop(CeilDiv(args.count, kTile), [&](int64_t tile) {
    const int64_t end = Least(args.count, (tile + 1) * kTile);
    Four<float> lanes = {};
#pragma unroll 1
    for (int64_t first = tile * kTile; first < end; first += kQuadsInFlight * kSumLanes) {
      Operands operands[kQuadsInFlight];
      LOSSD_UNROLL
      for (int q = 0; q < kQuadsInFlight; ++q) {
        operands[q] = FetchOperands(args, first + q * kSumLanes + Lane() * kQuad);
      }
      LOSSD_UNROLL
      for (const Operands& fetched : operands)
        Evaluate<Loss>(args, fetched, shared_upstream, lanes);
    }
    const float sum = FoldByHalves(lanes);
    if (args.tile_sums != nullptr && Lane() == 0) args.tile_sums[tile] = sum;
  });
}

}  // namespace

cudaError_t Launch(const ElementwiseLoss& args, const LaunchContext& context) {
  void (*kernel)(ElementwiseLoss) = nullptr;
  WithFormula(args.formula, [&](auto loss) { kernel = EvaluateTiles<decltype(loss)>; });
  return Start(kernel, WarpForEach(CeilDiv(args.count, kTile), context), context, args);
}

}  // namespace lossd::kernels::cuda
