#ifndef LOSSD_SERVER_OPS_PROJECTION_H_
#define LOSSD_SERVER_OPS_PROJECTION_H_

#include <string>
#include <vector>

#include "server/ops/head_input.h"

namespace lossd::server {

// The products of one head on one shard, for a chunk of rows and a block of classes. It holds only
// addresses and sizes, so a loop may keep a copy.
class Projection {
 public:
  Projection(const BoundCall& call, Program& program, Shard& shard, const Head& head,
             const HeadPlan& plan, const KeptRows& kept, InputGradient grad_input);

  bool has_gradient() const {
    return grad_input_.is_wanted() || grad_weight_.wanted || grad_bias_.wanted;
  }

  const kernels::LogitShape& shape() const { return head_.shape; }

  // Blocks past the plan's slots share the last one. A gradient replaces its logits.
  float* Logits(int64_t block) const;
  bool Keeps(int64_t block) const;

  // Comes before a chunk's first Forward.
  void PrepareForward(RowRange chunk, std::vector<Kernel>& kernels) const;
  void Forward(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const;
  kernels::DeferredSteps StepsOf(RowRange chunk, int64_t block) const;

  // Comes before a chunk's first Backward. `follows_forward` if the last Forward was this block's.
  void PrepareBackward(RowRange chunk, std::vector<Kernel>& kernels) const;
  void Backward(RowRange chunk, int64_t block, bool follows_forward,
                std::vector<Kernel>& kernels) const;
  // At home, once every shard's blocks of the chunk have been through Backward.
  void Finish(RowRange chunk, Stage& stage) const { grad_input_.Finish(chunk, input_, stage); }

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
  kernels::FloatsIn WeightOf(int64_t block) const;
  void NormalizeWeight(int64_t block, std::vector<Kernel>& kernels) const;
  kernels::BendTargets Bending(RowRange chunk, int64_t block) const;
  void AddToInput(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const;
  void AddToWeight(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const;
  void AddToBias(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const;

  int site_;
  RowRange classes_;
  Head head_;
  KeptRows kept_;
  int64_t width_;
  int64_t slots_;
  int64_t slot_floats_;
  HeadInput input_;
  kernels::FloatsIn weight_;
  kernels::FloatsIn bias_;
  InputGradient grad_input_;
  Sum grad_weight_;
  Sum grad_bias_;
  float* logits_;
  const float* one_;
  float* bias_chains_;  // Of the segment of rows that a chunk ended in.
  std::optional<ExactProjection> exact_;
  float* unit_weight_ = nullptr;       // A block of it, if the head normalizes,
  float* grad_unit_weight_ = nullptr;  // and for a 16-bit gradient, that block's.
  float* slopes_ = nullptr;            // Of the margin, for each row of a chunk.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_PROJECTION_H_
