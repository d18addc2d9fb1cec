#ifndef LOSSD_SERVER_OPS_PROJECTION_H_
#define LOSSD_SERVER_OPS_PROJECTION_H_

#include <string>
#include <vector>

#include "server/ops/block_sum.h"
#include "server/ops/head_plan.h"

namespace lossd::server {

// The products of one head on one shard, for a chunk of rows and a block of classes. It holds only
// addresses and sizes, so a loop may keep a copy.
class Projection {
 public:
  Projection(const BoundCall& call, Program& program, Shard& shard, const HeadNames& names,
             const HeadPlan& plan, BlockSum grad_input);

  bool has_gradient() const { return wants_input_ || grad_weight_.wanted || grad_bias_.wanted; }

  // Blocks past the plan's slots share the last one. A gradient replaces its logits.
  float* Logits(int64_t block) const;
  bool Keeps(int64_t block) const;

  // Comes before a chunk's first Forward.
  void PrepareForward(RowRange chunk, std::vector<Kernel>& kernels) const;
  void Forward(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const;
  kernels::DeferredSteps StepsOf(RowRange chunk, int64_t block) const;

  // Comes before a chunk's first Backward. Ignored rows then add nothing to the weight's gradient,
  // whatever they hold.
  void PrepareBackward(RowRange chunk, const kernels::HeadLoss& loss,
                       std::vector<Kernel>& kernels) const;
  void Backward(RowRange chunk, int64_t block, const kernels::HeadLoss& loss,
                std::vector<Kernel>& kernels) const;

 private:
  // A gradient that is summed over every row.
  struct Sum {
    bool wanted = false;
    kernels::FloatsOut out;
    float* so_far = nullptr;  // The output itself, if that is float32.
  };

  static Sum MakeSum(const BoundCall& call, Shard& shard, const std::string& name,
                     bool has_many_parts);

  int64_t SlotOf(int64_t block) const;
  HeadBlock BlockOf(RowRange chunk, int64_t block) const;
  void AddToInput(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const;
  void AddToWeight(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const;
  void AddToBias(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const;

  int site_;
  RowRange classes_;
  int64_t rows_;
  int64_t width_;
  int64_t slots_;
  int64_t slot_floats_;
  kernels::FloatsIn input_;
  kernels::FloatsIn weight_;
  kernels::FloatsIn bias_;
  bool wants_input_;
  BlockSum grad_input_;
  Sum grad_weight_;
  Sum grad_bias_;
  float* logits_;
  const float* one_;
  float* bias_chains_;  // Of the segment of rows that a chunk ended in.
  std::optional<ExactProjection> exact_;
  float* kept_input_ = nullptr;  // Without that.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_PROJECTION_H_
