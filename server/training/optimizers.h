// The optimizers, with PyTorch's names for their options and state.

#ifndef LOSSD_SERVER_TRAINING_OPTIMIZERS_H_
#define LOSSD_SERVER_TRAINING_OPTIMIZERS_H_

#include "server/ops/options.h"
#include "server/store/store.h"
#include "server/training/gradient.h"

namespace lossd::server {

struct Optimizer {
  // Checks one parameter's hyperparameters for one step.
  Result<BoundOptions> Bind(const Options& given) const;

  // The shape of one of a parameter's float32 state tensors. An unknown `state` is an error.
  Result<Shape> StateShape(const Resident& parameter, const std::string& state) const;

  // Gives the kernel of a step by `sum`, the total of `ranks` gradients. It counts the step in
  // `parameter`, a copy, and adds the state that it lacks. The caller must finish the stream.
  Result<Kernel> PrepareStep(StoredTensor& parameter, const BoundOptions& settings,
                             const Gradient& sum, int ranks, Stream& stream) const;

  std::string name;
  kernels::UpdateRule rule;
  std::vector<OptionSpec> options;
  std::string first;  // The names of the rule's state. Either may be empty.
  std::string second;
};

Result<const Optimizer*> FindOptimizer(const std::string& name);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_OPTIMIZERS_H_
