#ifndef LOSSD_SERVER_FRAMEWORK_BINDING_H_
#define LOSSD_SERVER_FRAMEWORK_BINDING_H_

#include <string>
#include <vector>

#include "server/framework/op.h"

namespace lossd::server {

// What the names of an op's numbered arguments start with. Empty if it has none.
std::string NumberedPrefix(const Op& op);

// The op with `count` arguments in place of each numbered one.
Op SpellOut(Op op, int64_t count);

// Checks a call against its op's declaration, and reports every fault.
Result<BoundCall> Bind(const Op& op, const std::vector<Operand>& operands, const Options& options,
                       const std::vector<std::string>& wrt);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_FRAMEWORK_BINDING_H_
