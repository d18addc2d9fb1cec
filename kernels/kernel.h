#ifndef LOSSD_KERNELS_KERNEL_H_
#define LOSSD_KERNELS_KERNEL_H_

#include <variant>

#include "kernels/exact_primitives.h"
#include "kernels/head_primitives.h"
#include "kernels/primitives.h"
#include "kernels/table_primitives.h"
#include "kernels/training_primitives.h"

namespace lossd::kernels {

// Any one primitive, with its arguments.
using Kernel =
    std::variant<Fill, Generate, WidenIndices, OffsetsToBounds, ResetBounds, Scan, SortByRow,
                 TargetWeights, SumTiles, SumTree, Average, CrossEntropy, PickedLoss, RowLoss,
                 HardestTriplets, CopyRows, SummarizeBlock, MergeBlocks, BlockGradient, ShapeLogits,
                 BendTargets, CountKept, ListKept, KeepLargest, SortLargest, ElementwiseLoss,
                 Product, RoundLines, TakeTargets, ExactProduct, Gather, Bag, SegmentSum,
                 DistinctRows, NumberRows, CountBelow, LookupDots, KeyIndices, ListTerms, AddRows,
                 Update, UpdateList, SumEach>;

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_KERNEL_H_
