#ifndef LOSSD_SERVER_OPS_REGISTRY_H_
#define LOSSD_SERVER_OPS_REGISTRY_H_

#include <string_view>
#include <vector>

#include "server/framework/op.h"

namespace lossd::server {

// Each is in the file of its name.
Op CrossEntropyOp();
Op NllLossOp();
Op KlDivOp();
Op BinaryCrossEntropyWithLogitsOp();
Op MseLossOp();
Op L1LossOp();
Op HuberLossOp();
Op TripletMarginLossOp();
Op BatchHardTripletLossOp();
Op EmbeddingOp();
Op EmbeddingBagOp();
Op EmbeddingBagCollectionOp();
Op LengthsToOffsetsOp();
Op LinearOp();
Op LinearCrossEntropyOp();
Op LinearLogProbsOp();
Op LinearKlDivOp();
Op LinearTopkOp();

const std::vector<Op>& AllOps();

Result<const Op*> FindOp(std::string_view name);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_REGISTRY_H_
