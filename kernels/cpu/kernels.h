#ifndef LOSSD_KERNELS_CPU_KERNELS_H_
#define LOSSD_KERNELS_CPU_KERNELS_H_

#include "kernels/host_kernels.h"

namespace lossd::kernels::LOSSD_ISA {

void RunGenerate(const Generate& args, Range tiles);
void RunSumTiles(const SumTiles& args, Range tiles);
void RunCrossEntropy(const CrossEntropy& args, Range rows, float* scratch);
void RunCrossEntropyAcrossRows(const CrossEntropy& args, Range rows, float* scratch);
void RunRowLoss(const RowLoss& args, Range rows);
void RunCopyRows(const CopyRows& args, Range rows);
void RunSummarizeBlock(const SummarizeBlock& args, Range rows);
void RunBlockGradient(const BlockGradient& args, Range rows);
void RunShapeLogits(const ShapeLogits& args, Range rows);
void RunKeepLargest(const KeepLargest& args, Range rows);
void RunElementwiseLoss(const ElementwiseLoss& args, Range tiles);
void RunProduct(const Product& args, Range rows, Range columns, float* scratch);
void RunRoundLines(const RoundLines& args, Range lines, float* scratch);
void RunExactProduct(const ExactProduct& args, Range rows, Range columns, float* scratch);
void RunGather(const Gather& args, Range positions);
void RunBag(const Bag& args, Range bags);
void RunSegmentSum(const SegmentSum& args, Range sorted_positions);
void RunLookupDots(const LookupDots& args, Range positions);
void RunAddRows(const AddRows& args, Range rows);
void RunUpdate(const Update& args, Range rows);

}  // namespace lossd::kernels::LOSSD_ISA

#endif  // LOSSD_KERNELS_CPU_KERNELS_H_
