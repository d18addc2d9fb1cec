// The primitives on a GPU.

#ifndef LOSSD_KERNELS_CUDA_LAUNCH_H_
#define LOSSD_KERNELS_CUDA_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstddef>

#include "kernels/exact_primitives.h"
#include "kernels/head_primitives.h"
#include "kernels/primitives.h"
#include "kernels/table_primitives.h"
#include "kernels/training_primitives.h"

// Returns a CUDA call's code, unless that is success.
#define LOSSD_CUDA_TRY(call)                                               \
  do {                                                                     \
    if (const cudaError_t code = (call); code != cudaSuccess) return code; \
  } while (false)

namespace lossd::kernels::cuda {

class TensorCores;

struct LaunchContext {
  cudaStream_t stream = nullptr;  // Of the thread's current device.
  int multiprocessors = 1;        // Shapes the grids, and never changes the bits.
  std::byte* scratch = nullptr;   // Device memory, aligned to 16.
  int64_t scratch_bytes = 0;      // ScratchBytes. A product makes do with less, at a cost in speed.
  TensorCores* tensor_cores = nullptr;  // Optional, and of that stream. It never changes the bits.
};

// Each queues its kernels and returns. The arguments may lie at any alignment of their type, but
// are read fastest from multiples of 16 bytes.
cudaError_t Launch(const Fill& args, const LaunchContext& context);
cudaError_t Launch(const Generate& args, const LaunchContext& context);
cudaError_t Launch(const WidenIndices& args, const LaunchContext& context);
cudaError_t Launch(const OffsetsToBounds& args, const LaunchContext& context);
cudaError_t Launch(const ResetBounds& args, const LaunchContext& context);
cudaError_t Launch(const Scan& args, const LaunchContext& context);
cudaError_t Launch(const SortByRow& args, const LaunchContext& context);
cudaError_t Launch(const TargetWeights& args, const LaunchContext& context);
cudaError_t Launch(const SumTiles& args, const LaunchContext& context);
cudaError_t Launch(const SumTree& args, const LaunchContext& context);
cudaError_t Launch(const Average& args, const LaunchContext& context);
cudaError_t Launch(const CrossEntropy& args, const LaunchContext& context);
cudaError_t Launch(const PickedLoss& args, const LaunchContext& context);
cudaError_t Launch(const RowLoss& args, const LaunchContext& context);
cudaError_t Launch(const HardestTriplets& args, const LaunchContext& context);
cudaError_t Launch(const CopyRows& args, const LaunchContext& context);
cudaError_t Launch(const SummarizeBlock& args, const LaunchContext& context);
cudaError_t Launch(const MergeBlocks& args, const LaunchContext& context);
cudaError_t Launch(const BlockGradient& args, const LaunchContext& context);
cudaError_t Launch(const ShapeLogits& args, const LaunchContext& context);
cudaError_t Launch(const BendTargets& args, const LaunchContext& context);
cudaError_t Launch(const CountKept& args, const LaunchContext& context);
cudaError_t Launch(const ListKept& args, const LaunchContext& context);
cudaError_t Launch(const KeepLargest& args, const LaunchContext& context);
cudaError_t Launch(const SortLargest& args, const LaunchContext& context);
cudaError_t Launch(const ElementwiseLoss& args, const LaunchContext& context);
cudaError_t Launch(const Product& args, const LaunchContext& context);
cudaError_t Launch(const RoundLines& args, const LaunchContext& context);
cudaError_t Launch(const TakeTargets& args, const LaunchContext& context);
cudaError_t Launch(const ExactProduct& args, const LaunchContext& context);
cudaError_t Launch(const Gather& args, const LaunchContext& context);
cudaError_t Launch(const Bag& args, const LaunchContext& context);
cudaError_t Launch(const SegmentSum& args, const LaunchContext& context);
cudaError_t Launch(const LookupDots& args, const LaunchContext& context);
cudaError_t Launch(const DistinctRows& args, const LaunchContext& context);
cudaError_t Launch(const NumberRows& args, const LaunchContext& context);
cudaError_t Launch(const CountBelow& args, const LaunchContext& context);
cudaError_t Launch(const AddRows& args, const LaunchContext& context);
cudaError_t Launch(const ListTerms& args, const LaunchContext& context);
cudaError_t Launch(const KeyIndices& args, const LaunchContext& context);
cudaError_t Launch(const Update& args, const LaunchContext& context);
cudaError_t Launch(const UpdateList& args, const LaunchContext& context);
cudaError_t Launch(const SumEach& args, const LaunchContext& context);

// These read only the sizes in `args`, whose pointers may be null.
int64_t ScratchBytes(const Scan& args, int multiprocessors);
int64_t ScratchBytes(const SortByRow& args, int multiprocessors);
int64_t ScratchBytes(const DistinctRows& args, int multiprocessors);
int64_t ScratchBytes(const CrossEntropy& args, int multiprocessors);
int64_t ScratchBytes(const Product& args, int multiprocessors);
int64_t ScratchBytes(const ExactProduct& args, int multiprocessors);
template <class Args>
int64_t ScratchBytes(const Args& /*args*/, int /*multiprocessors*/) {
  return 0;
}

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_LAUNCH_H_
