// The rows of a head that are not ignored. Only these are multiplied, as if there were no others.

#ifndef LOSSD_SERVER_OPS_KEPT_ROWS_H_
#define LOSSD_SERVER_OPS_KEPT_ROWS_H_

#include <memory>
#include <vector>

#include "server/framework/program.h"

namespace lossd::server {

// It holds only addresses and sizes, so a loop may keep a copy. Until their count has been read, as
// while a plan is sized, it takes all rows to be kept.
class KeptRows {
 public:
  explicit KeptRows(int64_t all) : all_(all), count_(all) {}
  // Ends the stage, so that what follows also finds the targets' check passed.
  KeptRows(Program& program, const int64_t* targets, int64_t all, int64_t ignore_index);

  // For a shard's own kernels. Join first.
  KeptRows On(Shard& shard, bool with_targets) const;

  int64_t count() const { return count_; }
  bool skips() const { return count_ < all_; }

  // Of a range of the kept rows: their targets, and their places among all, or null if it skips
  // none.
  const int64_t* Targets(RowRange rows) const { return From(targets_, rows.first); }
  const int64_t* Places(RowRange rows) const {
    return skips() ? From(places_, rows.first) : nullptr;
  }

  // The kept rows that share a kSegment of all the rows with this one.
  RowRange SegmentOf(int64_t row) const;

 private:
  int64_t all_;
  int64_t count_;
  bool may_skip_ = false;
  const int64_t* targets_ = nullptr;
  const int64_t* places_ = nullptr;
  std::shared_ptr<std::vector<int64_t>> segment_ends_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_KEPT_ROWS_H_
