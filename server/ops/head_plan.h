// How a fused head's rows are cut into chunks, and how many blocks of a chunk's logits are kept.
// Neither can change the bits: a row's results are its own, logits that are not kept are computed
// again, and the fma chains of the other gradients are carried from chunk to chunk. An exact
// product rounds a segment of rows together, so for the weight's gradient chunks are whole
// segments.

#ifndef LOSSD_SERVER_OPS_HEAD_PLAN_H_
#define LOSSD_SERVER_OPS_HEAD_PLAN_H_

#include <optional>
#include <string>
#include <vector>

#include "server/ops/exact_projection.h"
#include "server/ops/head_options.h"
#include "server/ops/kept_rows.h"

namespace lossd::server {

inline constexpr char kNormalizers[] = "normalizers";
// It has a row for each class. A teacher's may have more.
inline constexpr char kLeadWeight[] = "linear_weight";

// What a call does with its logits.
struct HeadWork {
  std::vector<Head> heads;  // Of the same rows.
  std::optional<kernels::HeadFormula> formula;
  bool may_ignore_rows = false;
  int64_t row_bytes = 0;  // Of any other workspace that follows a chunk.
};

OptionSpec MaxWorkspaceBytes();

class HeadPlan {
 public:
  HeadPlan(const BoundCall& call, HeadWork work);

  // Adds LIMIT_EXCEEDED if not even the least chunk fits the workspace. The rest needs it to fit.
  void Check(Violations& violations) const;

  const HeadWork& work() const { return work_; }
  const std::vector<Head>& heads() const { return work_.heads; }
  const Shape& row_shape() const { return row_shape_; }
  int64_t rows() const { return ElementCount(row_shape_); }
  int64_t classes() const { return call_[kLeadWeight].shape[0]; }
  int64_t chunk_rows() const { return chunk_rows_; }
  // The blocks of logits that a shard has room for. At least one.
  int64_t slots() const { return slots_; }

  // Cuts that many rows into chunks. There is at least one, which may be empty.
  int64_t Chunks(int64_t rows) const;
  int64_t RowsOfEachChunk(int64_t rows) const;

  bool HasLabels() const;
  bool PreparesInput(const Head& head) const { return head.normalizes || work_.may_ignore_rows; }

  // Nothing at `highest`.
  std::optional<ExactProjection::Needs> ExactNeeds(const Head& head, int64_t rows,
                                                   int64_t slots) const;

  // False if the caller has the normalizers from a forward call, and wants only gradients.
  bool HasSoftmaxPass() const { return !call_.gradients_only || !call_.Has(kNormalizers); }

  // Leaves the kernels' scratch what the chunks do not need.
  void Limit(Program& program) const;

 private:
  int64_t ChooseRows(int64_t worth_keeping) const;
  int64_t LeastRows() const;
  int64_t LeastLimit() const;
  int64_t DefaultLimit() const;
  bool RoundsSegmentsOfRows() const;
  int64_t ChunkBytes(int64_t rows, int64_t slots) const;
  int64_t LeastScratch(int64_t rows) const;
  int64_t SummaryBytes(int64_t rows) const;
  bool Fits(int64_t rows, int64_t slots) const;

  const BoundCall& call_;
  const HeadWork work_;
  Shape row_shape_;
  int64_t partials_;
  int64_t limit_;
  int64_t chunk_rows_ = 0;
  int64_t slots_ = 1;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_HEAD_PLAN_H_
