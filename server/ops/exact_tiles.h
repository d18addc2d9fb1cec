#ifndef LOSSD_SERVER_OPS_EXACT_TILES_H_
#define LOSSD_SERVER_OPS_EXACT_TILES_H_

#include <vector>

#include "server/ops/precision.h"

namespace lossd::server {

// A product of any size as exact ones, in a bounded workspace: each turn does one segment of one
// tile of the result. It holds only addresses and sizes, so a loop may keep a copy.
class ExactTiles {
 public:
  // For products of the same rows and columns as `largest`, and as many segments.
  ExactTiles(Site& site, int slices, const kernels::Product& largest, bool left_is_gradient);

  int64_t turns() const;

  // A product's turns must come in order. `earlier` needs a product of one segment.
  std::vector<Kernel> Turn(const kernels::Product& product, int64_t turn,
                           kernels::EarlierSums earlier = {}) const;

 private:
  int64_t down_;
  int64_t across_;
  int64_t segments_;
  bool left_is_gradient_;
  RoundedLines left_;
  RoundedLines right_;
  float* totals_;  // Of a tile's segments, for an output too narrow to hold them.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_EXACT_TILES_H_
