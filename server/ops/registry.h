#ifndef LOSSD_SERVER_OPS_REGISTRY_H_
#define LOSSD_SERVER_OPS_REGISTRY_H_

#include <string_view>
#include <vector>

#include "server/ops/op.h"

namespace lossd::server {

// Each is in the file of its name.
Op CrossEntropyOp();
Op KlDivOp();
Op EmbeddingOp();
Op EmbeddingBagOp();
Op LengthsToOffsetsOp();
Op LinearOp();

const std::vector<Op>& AllOps();

Result<const Op*> FindOp(std::string_view name);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_REGISTRY_H_
