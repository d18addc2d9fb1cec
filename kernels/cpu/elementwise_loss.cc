#include <hwy/cache_control.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/row_sum.h"
#include "kernels/cpu/vector_bundle.h"
#include "kernels/math/elements.h"
#include "kernels/math/elementwise_losses.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

// How far ahead memory is fetched, in elements. The hardware stops at each page.
constexpr int64_t kPrefetchAhead = 512;

// A gradient this large leaves the caches before anyone reads it.
constexpr int64_t kLeastStreamed = 4 << 20;

template <class Formula>
void RecordFirstRefused(const ElementwiseLoss& args, Slice slice) {
  for (int64_t i = slice.start; i < slice.start + slice.count; ++i) {
    if (Formula::Refuses(Load(args.target, i))) return RecordBad(args.first_bad, i);
  }
}

template <class Formula>
float RunTile(const ElementwiseLoss& args, Slice slice) {
  TileReader readers[5];
  const float* const inputs = readers[0].Read(args.input, slice);
  const float* const targets = readers[1].Read(args.target, slice);
  const bool per_loss = args.upstream.per_loss;
  const float* const upstreams = per_loss ? readers[2].Read(args.upstream.values, slice) : nullptr;
  const float* const parameters = readers[3].Read(args.parameters, slice, args.count);
  const float* const weights = readers[4].Read(args.weights, slice, args.count);
  const Floats shared_parameter = args.parameter;
  const Floats shared_upstream = Load(args.upstream, 0);
  TileWriter input_writer(args.grad_input, slice);
  TileWriter target_writer(args.grad_target, slice);
  float* const losses = args.losses != nullptr ? args.losses + slice.start : nullptr;
  float* const grad_inputs = input_writer.data();
  float* const grad_targets = target_writer.data();

  Floats refused = 0.0F;
  const float sum = TileSum(slice.count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
    PrefetchToL1(inputs + i + kPrefetchAhead);
    PrefetchToL1(targets + i + kPrefetchAhead);
    const Floats target = vector.Load(targets + i);
    refused = Select(Formula::Refuses(target), 1.0F, refused);
    const Floats upstream = per_loss ? vector.Load(upstreams + i) : shared_upstream;
    auto terms = Formula::Evaluate(
        vector.Load(inputs + i), target, weights != nullptr ? Floats(1.0F) : upstream,
        parameters != nullptr ? vector.Load(parameters + i) : shared_parameter);
    if (weights != nullptr) terms = Weighted(terms, vector.Load(weights + i), upstream);
    const auto store = [&](Floats value, float* to) LOSSD_LOOP_BODY {
      if (to == nullptr) return;
      PrefetchToL1(to + i + kPrefetchAhead);
      vector.Store(Canonical(value), to + i);
    };
    store(terms.loss, losses);
    store(terms.grad_input, grad_inputs);
    store(terms.grad_target, grad_targets);
    return terms.loss;
  });
  if (Any(refused > 0.0F)) RecordFirstRefused<Formula>(args, slice);
  return sum;
}

// What training asks for: a reduced loss, without weights, and no gradient but the input's.
bool IsUsual(const ElementwiseLoss& args) {
  return args.losses == nullptr && !args.upstream.per_loss && args.grad_target.data == nullptr &&
         args.parameters.values.data == nullptr && args.weights.values.data == nullptr;
}

// Whether to store it past the caches, which saves reading the lines that it overwrites.
bool StreamsGradient(const ElementwiseLoss& args) {
  const FloatsOut out = args.grad_input;
  return args.count >= kLeastStreamed && out.data != nullptr && out.type == DType::kFloat32 &&
         reinterpret_cast<uintptr_t>(out.data) % kCacheLine == 0;
}

// Of a whole tile. With so much less to hold, the registers have room for a bundle.
template <class Formula>
float RunUsualTile(const ElementwiseLoss& args, Slice slice) {
  TileReader readers[2];
  const float* const inputs = readers[0].Read(args.input, slice);
  const float* const targets = readers[1].Read(args.target, slice);
  const float parameter = args.parameter;
  const float upstream = Load(args.upstream, 0);
  TileWriter writer(args.grad_input, slice);
  float* const grads = writer.data();
  const bool streams = StreamsGradient(args);

  LaneSums sums;
  bool refused = false;
  for (int64_t i = 0; i < kTile; i += kBundleLanes) {
    PrefetchBundle(inputs + i + kPrefetchAhead);
    PrefetchBundle(targets + i + kPrefetchAhead);
    const FloatBundle target = LoadBundle(targets + i);
    refused |= Any(Formula::Refuses(target));
    const auto terms = Formula::template Evaluate<FloatBundle>(LoadBundle(inputs + i), target,
                                                               upstream, parameter);
    LOSSD_UNROLL
    for (int v = 0; v < kBundleVectors; ++v) sums.Add(i + v * kLanes, terms.loss.parts[v]);
    if (streams) {
      StreamBundle(Canonical(terms.grad_input), grads + i);
    } else if (grads != nullptr) {
      PrefetchBundle(grads + i + kPrefetchAhead);
      StoreBundle(Canonical(terms.grad_input), grads + i);
    }
  }
  if (refused) RecordFirstRefused<Formula>(args, slice);
  return sums.Fold();
}

}  // namespace

void RunElementwiseLoss(const ElementwiseLoss& args, Range tiles) {
  const bool usual = IsUsual(args);
  WithFormula(args.formula, [&]<class Formula>(Formula /*formula*/) {
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const Slice slice = TileOf(tile, args.count);
      const float sum = usual && slice.count == kTile ? RunUsualTile<Formula>(args, slice)
                                                      : RunTile<Formula>(args, slice);
      if (args.tile_sums != nullptr) args.tile_sums[tile] = sum;
    }
  });
  if (usual && StreamsGradient(args)) hwy::FlushStream();
}

}  // namespace lossd::kernels::LOSSD_ISA
