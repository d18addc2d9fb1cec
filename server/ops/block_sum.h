// The gradient of a linear layer's input: a partial product for each block of the weight's rows,
// added in a tree of adjacent pairs. A shard sends home the roots of the whole subtrees that it
// owns, since adding the shards' totals would change the bits.

#ifndef LOSSD_SERVER_OPS_BLOCK_SUM_H_
#define LOSSD_SERVER_OPS_BLOCK_SUM_H_

#include <vector>

#include "server/framework/program.h"

namespace lossd::server {

// The blocks that a shard's rows make up.
RowRange BlocksOf(RowRange rows);

// The rows of one of those blocks, counted from the shard's first.
RowRange RowsOfBlock(RowRange rows, int64_t block);

// It holds only addresses and sizes, so a loop may keep a copy.
class BlockSum {
 public:
  // How many partials any one site may hold at once.
  static int64_t MostPartials(const std::vector<RowRange>& cut);

  BlockSum() = default;
  // For up to `most_rows` rows of `out` at a time.
  BlockSum(std::vector<Shard>& shards, int64_t most_rows, int64_t width, kernels::FloatsOut out);

  // Appends `partial`, for which it picks the `out`, and the sums that it completes. A site's
  // blocks must come in order.
  void Add(int site, int64_t block, kernels::Product partial, RowRange rows,
           std::vector<Kernel>& kernels) const;

  // The same for a kernel that does those sums itself.
  struct Place {
    kernels::EarlierSums earlier;
    kernels::FloatsOut out;
  };
  Place PlaceOf(int site, int64_t block, RowRange rows) const;

  // Writes those rows of `out`, once every block has been added.
  void Finish(RowRange rows, Stage& stage) const;

 private:
  struct Part {
    RowRange blocks;
    float* partials;  // Its stack of subtrees.
    float* at_home;   // Where its roots go.
  };

  bool IsLoneBlockAtHome() const { return blocks_ == 1 && parts_[home_].blocks.count == 1; }
  float* At(float* partials, size_t place) const;
  Kernel Sum(float* left, const float* right, int64_t rows) const;

  std::vector<Part> parts_;
  int home_ = 0;
  int64_t blocks_ = 0;
  int64_t width_ = 0;
  int64_t partial_floats_ = 0;
  kernels::FloatsOut out_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_BLOCK_SUM_H_
