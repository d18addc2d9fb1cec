// The optimizers, with PyTorch's names for their options and state.

#ifndef LOSSD_SERVER_TRAINING_OPTIMIZERS_H_
#define LOSSD_SERVER_TRAINING_OPTIMIZERS_H_

#include "server/framework/options.h"
#include "server/store/store.h"
#include "server/training/gradient.h"

namespace lossd::server {

// The state that holds a 16-bit weight in float32.
inline constexpr char kMaster[] = "master";

struct Optimizer {
  // Checks one parameter's hyperparameters for one step.
  Result<BoundOptions> Bind(const Options& given) const;

  // The shape of one of a parameter's float32 state tensors. An unknown `state` is an error.
  Result<Shape> StateShape(const Resident& parameter, const std::string& state) const;

  // Whether a row whose gradient is zero can change, or its state can.
  bool MovesIdleRows(const BoundOptions& settings) const;

  // Gives each shard the kernels of a step by its sum, the total of `ranks` gradients. It counts
  // the step in `parameter`, a copy, and allocates the state that it lacks, which the kernels fill.
  Result<std::vector<std::vector<Kernel>>> PrepareStep(StoredTensor& parameter,
                                                       const BoundOptions& settings,
                                                       const std::vector<Gradient>& sums,
                                                       int ranks) const;

  // One of the rule's two tensors of state.
  struct State {
    std::string name;         // Empty if it has none.
    std::string initial;      // The option that it starts at. Empty for 0.
    std::string unless_zero;  // An option without which it is not needed, or empty.
    bool is_rowwise = false;  // One number for each row of a matrix.
  };

  // What a step knows beside its options.
  struct Progress {
    int64_t steps;  // With this one.
    bool first_is_new;
  };

  std::string name;
  kernels::UpdateRule rule;
  std::vector<OptionSpec> options;
  State first;
  State second;
  // Optional. Checks what the options' own ranges cannot say.
  Status (*check)(const BoundOptions& settings) = nullptr;
  // `rates` comes with the scale, the weight decay and the learning rate.
  void (*set_rates)(const BoundOptions& settings, Progress progress,
                    kernels::UpdateRates& rates) = nullptr;
};

Result<const Optimizer*> FindOptimizer(const std::string& name);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_OPTIMIZERS_H_
