#include "kernels/cpu/kernels.h"

#include "kernels/cpu/vector.h"

namespace lossd::kernels::LOSSD_ISA {

extern const HostKernels kKernels = {
    .name = HWY_STR(LOSSD_ISA),
    .generate = RunGenerate,
    .sum_tiles = RunSumTiles,
    .cross_entropy = RunCrossEntropy,
    .row_loss = RunRowLoss,
    .copy_rows = RunCopyRows,
    .summarize_block = RunSummarizeBlock,
    .block_gradient = RunBlockGradient,
    .shape_logits = RunShapeLogits,
    .keep_largest = RunKeepLargest,
    .elementwise_loss = RunElementwiseLoss,
    .product = RunProduct,
    .round_lines = RunRoundLines,
    .exact_product = RunExactProduct,
    .gather = RunGather,
    .bag = RunBag,
    .segment_sum = RunSegmentSum,
    .lookup_dots = RunLookupDots,
    .add_rows = RunAddRows,
    .update = RunUpdate,
};

}  // namespace lossd::kernels::LOSSD_ISA
