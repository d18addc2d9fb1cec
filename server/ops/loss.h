// What every loss shares: the reduction, its extras, and the gradient that comes back through it.

#ifndef LOSSD_SERVER_OPS_LOSS_H_
#define LOSSD_SERVER_OPS_LOSS_H_

#include <string>
#include <vector>

#include "server/ops/program.h"

namespace lossd::server {

OptionSpec Reduction(std::vector<std::string> choices = {"none", "mean", "sum"});

// Use in this order: set the denominator, launch a kernel with Upstream(), then reduce.
class Loss {
 public:
  // Declares the output, and for a reduced loss the extras. `shape` is that of the unreduced loss.
  Loss(const BoundCall& call, Program& program, const Shape& shape);

  bool is_reduced() const { return reduction_ != "none"; }

  // Where the unreduced losses go. Null if they are reduced.
  float* unreduced() const { return is_reduced() ? nullptr : output_; }

  // What a mean divides by: a count, or the sum of a weight for each loss. These three do nothing
  // for an unreduced loss.
  void SetDenominator(int64_t count);
  void SumDenominator(const float* weights);
  void Reduce(const float* losses);

  // Null if no gradient is wanted.
  kernels::Upstream Upstream();

  // For a kernel that summed its own tiles.
  void ReduceTiles(const float* tile_sums);

 private:
  const float* SumTiles(const float* values);

  const BoundCall& call_;
  Program& program_;
  const std::string reduction_;
  const int64_t count_;
  float* const output_;
  float* sum_ = nullptr;
  float* denominator_ = nullptr;
};

// The whole of a loss of 'input' and 'target' that has one formula for each element. `refusal`
// explains a target that the formula refuses.
void EmitElementwiseLoss(const BoundCall& call, Program& program, kernels::Formula formula,
                         int64_t denominator, Program::Explain refusal);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_LOSS_H_
