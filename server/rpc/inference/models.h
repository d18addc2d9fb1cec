// Ops as the models of the Open Inference Protocol. A model's one version is the numerics version.

#ifndef LOSSD_SERVER_RPC_INFERENCE_MODELS_H_
#define LOSSD_SERVER_RPC_INFERENCE_MODELS_H_

#include <string>

#include "inference/inference.pb.h"
#include "server/framework/op.h"

namespace lossd::server {

std::string ModelVersion();

// An empty `version` is any.
Result<const Op*> FindModel(const std::string& name, const std::string& version);

// The protocol has room for one type and rank for each input, so these give the op's first form.
inference::ModelMetadataResponse MetadataOf(const Op& op);
inference::ModelConfig ConfigOf(const Op& op);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_INFERENCE_MODELS_H_
