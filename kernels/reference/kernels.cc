#include "kernels/reference/kernels.h"

namespace lossd::kernels {

const HostKernels& ReferenceKernels() {
  static constexpr HostKernels kKernels = {
      .name = "scalar",
      .generate = reference::RunGenerate,
      .sum_tiles = reference::RunSumTiles,
      .cross_entropy = reference::RunCrossEntropy,
      .row_loss = reference::RunRowLoss,
      .copy_rows = reference::RunCopyRows,
      .summarize_block = reference::RunSummarizeBlock,
      .block_gradient = reference::RunBlockGradient,
      .shape_logits = reference::RunShapeLogits,
      .keep_largest = reference::RunKeepLargest,
      .elementwise_loss = reference::RunElementwiseLoss,
      .product = reference::RunProduct,
      .round_lines = reference::RunRoundLines,
      .exact_product = reference::RunExactProduct,
      .gather = reference::RunGather,
      .bag = reference::RunBag,
      .segment_sum = reference::RunSegmentSum,
      .lookup_dots = reference::RunLookupDots,
      .add_rows = reference::RunAddRows,
      .update = reference::RunUpdate,
  };
  return kKernels;
}

}  // namespace lossd::kernels
