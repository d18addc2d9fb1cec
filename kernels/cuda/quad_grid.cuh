// A grid with a thread for each four columns of each row.

#ifndef LOSSD_KERNELS_CUDA_QUAD_GRID_CUH_
#define LOSSD_KERNELS_CUDA_QUAD_GRID_CUH_

#include "kernels/cuda/quads.cuh"

namespace lossd::kernels::cuda {

// Blocks are as wide as the rows, and as tall as that leaves room for.
inline Grid ThreadForEachQuad(int64_t rows, int64_t columns, const LaunchContext& context) {
  const int64_t quads = CeilDiv(columns, kQuad);
  unsigned across = 1;
  while (across < Least(quads, kBlockThreads)) across *= 2;
  const unsigned down = kBlockThreads / across;
  const unsigned blocks_across = Least(CeilDiv(quads, across), kMostBlocksInY);
  return {{BlocksFor(rows, down, context), blocks_across}, {across, down}};
}

// Calls body(row, first column) for this thread's quads of that grid.
template <class Body>
LOSSD_DEVICE void QuadLoop(int64_t rows, int64_t columns, Body body) {
  const int64_t row_step = int64_t{gridDim.x} * blockDim.y;
  const int64_t column_step = gridDim.y * blockDim.x * kQuad;
  for (int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; row < rows; row += row_step) {
    int64_t column = (blockIdx.y * blockDim.x + threadIdx.x) * kQuad;
    for (; column < columns; column += column_step) body(row, column);
  }
}

LOSSD_DEVICE Quad QuadOfRow(int64_t row, int64_t column, int64_t width, bool present = true) {
  return QuadAt(row * width + column, present ? width - column : 0);
}

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_QUAD_GRID_CUH_
