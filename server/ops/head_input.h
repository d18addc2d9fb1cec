// A head's input as its products take it, a chunk at a time: without the rows that are ignored, and
// perhaps of length 1. Both classes hold only addresses and sizes, so a loop may keep a copy.

#ifndef LOSSD_SERVER_OPS_HEAD_INPUT_H_
#define LOSSD_SERVER_OPS_HEAD_INPUT_H_

#include <vector>

#include "server/ops/block_sum.h"
#include "server/ops/head_plan.h"

namespace lossd::server {

// Gives each of the rows the length 1.
Kernel Normalizing(kernels::FloatsIn rows, int64_t count, int64_t width, float* out);
// Turns the gradient of those into that of `rows`. `out` may be the memory of `gradient`.
Kernel Unnormalizing(const float* gradient, kernels::FloatsIn rows, int64_t count, int64_t width,
                     kernels::FloatsOut out);

// On one shard.
class HeadInput {
 public:
  HeadInput(const BoundCall& call, Program& program, Shard& shard, const Head& head,
            const HeadPlan& plan, KeptRows kept);

  void Prepare(RowRange chunk, std::vector<Kernel>& kernels) const;
  kernels::FloatsIn Rows(RowRange chunk) const;

  // At home, once the chunk's products have ended. `gradient` is that of its Rows, and is changed.
  void Undo(RowRange chunk, float* gradient, kernels::FloatsOut out,
            std::vector<Kernel>& kernels) const;

 private:
  kernels::FloatsIn Gather(RowRange chunk, std::vector<Kernel>& kernels) const;

  KeptRows kept_;
  bool normalizes_;
  int64_t width_;
  kernels::FloatsIn all_;
  float* prepared_ = nullptr;
};

// The input's gradient, which is summed over the blocks of all shards.
class InputGradient {
 public:
  InputGradient() = default;
  InputGradient(const BoundCall& call, Program& program, std::vector<Shard>& shards,
                const Head& head, const HeadPlan& plan, const KeptRows& kept);

  bool is_wanted() const { return is_wanted_; }
  const BlockSum& sum() const { return sum_; }
  // The rows of the sum that a chunk has.
  RowRange RowsOf(RowRange chunk) const { return {is_direct_ ? chunk.first : 0, chunk.count}; }

  // `input` is the one at home.
  void Finish(RowRange chunk, const HeadInput& input, Stage& stage) const;

 private:
  bool is_wanted_ = false;
  bool is_direct_ = true;  // The products take the rows as they are.
  int home_ = 0;
  kernels::FloatsOut out_;
  float* of_chunk_ = nullptr;
  BlockSum sum_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_HEAD_INPUT_H_
