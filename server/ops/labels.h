// What the losses of class labels share.

#ifndef LOSSD_SERVER_OPS_LABELS_H_
#define LOSSD_SERVER_OPS_LABELS_H_

#include "server/framework/program.h"

namespace lossd::server {

OptionSpec IgnoreIndex();
OptionSpec LabelSmoothing();

// An input of [C], or of [N,C,...], as [outer, classes, inner].
struct ClassAxes {
  Shape rows;  // Without the class axis.
  int64_t outer = 0;
  int64_t classes = 0;
  int64_t inner = 0;
};

ClassAxes SplitAtClasses(const Shape& input);

// An Op's `advise`, for such an 'input' with its 'target'.
void AdviseOnClassAxis(const std::vector<Operand>& operands, Violation& violation);

// 'target' as int64, with class 0 for a bad label: so the kernels need not wait for its check,
// which fails the call after them. `source` is the argument that has the classes.
const int64_t* SafeLabels(const BoundCall& call, Program& program, int64_t classes,
                          const std::string& source);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_LABELS_H_
