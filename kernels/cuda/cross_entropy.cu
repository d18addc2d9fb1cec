// A row of up to one tile stays in the registers of a warp, or of part of one, and is read once.

#include "kernels/cuda/cross_entropy_part.cuh"
#include "kernels/cuda/narrow_row.cuh"

extern __shared__ __align__(16) float staged_weights[];

namespace lossd::kernels::cuda {
namespace {

// A row that is all in one part. Returns whether it is correct. One that does not count is still
// worked through, since it may share its warp with others.
template <bool kOneMass, class Part>
LOSSD_DEVICE bool RunShortRow(const CrossEntropy& args, const Part& part, int64_t row,
                              int64_t start, Label label, bool stores_loss) {
  const auto target = static_cast<int>(label.target);
  const float target_logit = target >= 0 ? Load(args.logits, start + target * args.inner) : 0.0F;
  const float upstream = label.counts ? Load(args.upstream, row) : 0.0F;
  CrossEntropyPart<Part, kOneMass> held(args, staged_weights);
  held.Read(part, 0, target);
  const float maximum = held.Maximum(part);
  const bool is_maximum = target >= 0 && target_logit == maximum;
  const bool is_best = !held.HasBefore(part, target, maximum, is_maximum) && is_maximum;
  const float base = BaseOf(maximum);
  SoftmaxSums<kOneMass> sums = held.Sum(part, base, HasGradient(args));
  if (args.classes > 0) sums[0] += maximum - maximum;  // The only block's factor is 1, or NaN.
  const RowTotals<kOneMass> totals(args, target, maximum, sums);
  if (stores_loss) args.losses[row] = label.counts ? totals.Loss(target_logit) : 0.0F;
  if (HasGradient(args)) {
    const float scale = SoftmaxScale(upstream, totals.mass, totals.exp_sum);
    held.WriteGradients(part, 0, target, {base, scale, maximum, totals.exp_sum}, totals.mass,
                        upstream, label.counts);
  }
  return stores_loss && is_best && IsNumber(totals.exp_sum);
}

// The grid has threads for every row: a loop would keep too many registers.
template <bool kOneMass>
__global__ void __launch_bounds__(kBlockThreads, kOneMass ? 5 : 3)
    SoftmaxOfNarrowRows(const __grid_constant__ CrossEntropy args, int log_threads) {
  __shared__ __align__(16) float dealt[kBlockWarps][NarrowRow::kDealt];
  StageWeights<kOneMass>(args, staged_weights);
  const int together = kWarp >> log_threads;
  const int64_t first_row = (int64_t{blockIdx.x} * kBlockWarps + WarpInBlock()) * together;
  const int64_t left = args.outer * args.inner - first_row;
  if (left <= 0) return;
  const int row_in_warp = Lane() >> log_threads;
  const bool exists = row_in_warp < left;
  const int64_t row = first_row + row_in_warp;
  const int64_t start = RowStart(args, row);
  const NarrowRow part(start, static_cast<int>(args.classes), args.inner, log_threads,
                       static_cast<int>(Least(together, left)), dealt[WarpInBlock()]);
  const bool is_correct = RunShortRow<kOneMass>(args, part, row, start, Label(args, row, exists),
                                                exists && part.leads());
  // Once for a warp, since atomics on one address take turns.
  const unsigned alike = __match_any_sync(kWholeWarp, is_correct ? 1 : 0);
  if (is_correct && alike >> Lane() == 1 && args.correct != nullptr)
    Increment(args.correct, __popc(alike));
}

template <bool kOneMass>
__global__ void __launch_bounds__(kBlockThreads, kOneMass ? 5 : 4)
    SoftmaxOfOneTile(const __grid_constant__ CrossEntropy args) {
  StageWeights<kOneMass>(args, staged_weights);
  unsigned correct = 0;
  WarpLoop(args.outer * args.inner, [&](int64_t row) {
    const int64_t start = RowStart(args, row);
    const Tile<> tile(start, args.classes, args.inner);
    const Label label(args, row);
    if (!label.counts) {
      if (Lane() == 0) args.losses[row] = 0.0F;
      return tile.Clear(args.grad_logits);
    }
    if (RunShortRow<kOneMass>(args, tile, row, start, label, Lane() == 0)) ++correct;
  });
  if (args.correct != nullptr && correct > 0) Increment(args.correct, correct);
}

template <bool kOneMass>
cudaError_t LaunchAs(const CrossEntropy& args, const LaunchContext& context) {
  const int64_t rows = args.outer * args.inner;
  if (args.classes > NarrowRow::kLength) {
    const Grid grid = WithStagedWeights(WarpForEach(rows, context), args);
    return Start(SoftmaxOfOneTile<kOneMass>, grid, context, args);
  }
  const int log_threads = NarrowRow::LogThreadsFor(args.classes, args.inner);
  const int64_t blocks = CeilDiv(rows << log_threads, kBlockThreads);
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;  // Over 128 GiB of losses.
  const Grid grid = {static_cast<unsigned>(blocks), kBlockThreads,
                     StagedWeights(args) * sizeof(float)};
  return Start(SoftmaxOfNarrowRows<kOneMass>, grid, context, args, log_threads);
}

}  // namespace

cudaError_t Launch(const CrossEntropy& args, const LaunchContext& context) {
  if (args.classes > kTile) return LaunchOnLongRows(args, context);
  return HasOneMass(args) ? LaunchAs<true>(args, context) : LaunchAs<false>(args, context);
}

}  // namespace lossd::kernels::cuda
