// How the threads of a block share rows. A block's x covers a row, and its y the rows.

#ifndef LOSSD_KERNELS_CUDA_ROW_SHAPES_CUH_
#define LOSSD_KERNELS_CUDA_ROW_SHAPES_CUH_

#include <algorithm>

#include "kernels/cuda/tile.cuh"

namespace lossd::kernels::cuda {

struct RowLayout {
  dim3 threads;
  int64_t width_per_warp = kTile;
};

// The pair tree of a thread that has one tile.
class OneSum {
 public:
  LOSSD_DEVICE void Add(float value) { total_ = value; }
  LOSSD_DEVICE float Total() const { return total_; }

 private:
  float total_ = 0.0F;
};

// A warp for each tile of a row. Rows of one tile share a block, and need no barrier.
template <int kMostWarps, int kQuads = kTileQuads>
struct ShortRows {
  static_assert(kQuads == kTileQuads || kMostWarps == 1);
  using Tile = cuda::Tile<kQuads>;
  using Tree = OneSum;
  static constexpr int kMostThreads = std::max(kMostWarps * kWarp, kBlockThreads);
  static constexpr int kMostWidth = kMostWarps * Tile::kLength;
  static constexpr bool kKeepsRow = true;

  static RowLayout Layout(int64_t width) {
    const unsigned warps = CeilDiv(width, kTile);
    return {{warps * kWarp, warps == 1 ? kBlockWarps : 1U}};
  }

  // Calls body(first element) for each of this thread's tiles.
  template <class Body>
  static LOSSD_DEVICE void ForEachTile(int64_t /*width*/, int64_t /*width_per_warp*/, Body body) {
    body(kMostWarps == 1 ? 0 : WarpInBlock() * kTile);
  }

  // Turns each warp's values into the whole row's.
  template <int kCount, class Operation>
  static LOSSD_DEVICE void Combine(float (&values)[kCount], Operation operation) {
    if (kMostWarps > 1 && blockDim.x > kWarp) CombineWarps<kMostWarps>(values, operation);
  }
};

// A block for a row, and a run of tiles for each warp. The passes follow each other closely, so
// the later ones can find the row in the L2 cache.
template <int kMostWarps>
struct LongRows {
  using Tile = cuda::Tile<>;
  using Tree = WarpPairTree;
  static constexpr int kMostThreads = kMostWarps * kWarp;
  static constexpr bool kKeepsRow = false;

  static RowLayout Layout(int64_t width) {
    const int64_t each = kTile * PartsPerWarp(CeilDiv(width, kTile), kMostWarps);
    return {static_cast<unsigned>(CeilDiv(width, each) * kWarp), each};
  }

  template <class Body>
  static LOSSD_DEVICE void ForEachTile(int64_t width, int64_t width_per_warp, Body body) {
    const int64_t begin = WarpInBlock() * width_per_warp;
    const int64_t end = Least(width, begin + width_per_warp);
    for (int64_t first = begin; first < end; first += kTile) body(first);
  }

  template <int kCount, class Operation>
  static LOSSD_DEVICE void Combine(float (&values)[kCount], Operation operation) {
    CombineWarps<kMostWarps>(values, operation);
  }
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_ROW_SHAPES_CUH_
