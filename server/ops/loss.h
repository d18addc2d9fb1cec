// What every loss shares: the reduction, its extras, and the gradient that comes back through it.

#ifndef LOSSD_SERVER_OPS_LOSS_H_
#define LOSSD_SERVER_OPS_LOSS_H_

#include <string>
#include <vector>

#include "server/framework/program.h"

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

  // Where a kernel is to put the losses that Reduce gets.
  float* Losses() { return is_reduced() ? program_.Workspace<float>(count_) : output_; }

  // What a mean divides by: a count, or the sum of a weight for each loss, or for each target that
  // is not ignored. These four do nothing for an unreduced loss.
  void SetDenominator(int64_t count);
  void SumDenominator(kernels::FloatsIn weights);
  void WeighTargets(const int64_t* targets, int64_t ignore_index, kernels::FloatsIn class_weights);
  void Reduce(const float* losses);

  // Null if no gradient is wanted.
  kernels::Upstream Upstream();

  // For a kernel that summed its own tiles.
  void ReduceTiles(const float* tile_sums);

 private:
  const float* SumTiles(kernels::FloatsIn values);

  const BoundCall& call_;
  Program& program_;
  const std::string reduction_;
  const int64_t count_;
  float* const output_;
  float* sum_ = nullptr;
  float* denominator_ = nullptr;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_LOSS_H_
