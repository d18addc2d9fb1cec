// The whole of a loss of 'input' and 'target' that has one formula for each element, and may have
// a 'weight'.

#ifndef LOSSD_SERVER_OPS_ELEMENTWISE_LOSS_H_
#define LOSSD_SERVER_OPS_ELEMENTWISE_LOSS_H_

#include "server/ops/loss.h"

namespace lossd::server {

struct ElementwiseSpec {
  kernels::Formula formula;
  float parameter = 1;
  std::string parameters;  // The optional argument that gives each element its own.
  int64_t denominator;
  bool divides_by_weights = false;  // Instead, if there is a 'weight'. It may not broadcast.
  Explain refusal;                  // Explains a target that the formula refuses.
};

void EmitElementwiseLoss(const BoundCall& call, Program& program, ElementwiseSpec spec);

// 'input', 'target' and an optional 'weight', all of one shape.
Form WeightedPairs();

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_ELEMENTWISE_LOSS_H_
