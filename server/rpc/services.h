// The gRPC services. Each keeps references to its arguments.

#ifndef LOSSD_SERVER_RPC_SERVICES_H_
#define LOSSD_SERVER_RPC_SERVICES_H_

#include <grpcpp/impl/service_type.h>

#include <atomic>
#include <memory>

#include "server/checkpoints/checkpoints.h"
#include "server/rpc/backend.h"
#include "server/rpc/lease_stream.h"

namespace lossd::server {

using ServicePtr = std::unique_ptr<grpc::Service>;

ServicePtr MakeLossdService(const Backend& backend, LeaseStreams& lease_streams);
ServicePtr MakeTrainingService(const Backend& backend);

// `checkpoints` may be null.
ServicePtr MakeCheckpointService(const Backend& backend, Checkpoints* checkpoints);
ServicePtr MakeJobService(const Backend& backend, Checkpoints* checkpoints);

// The Open Inference Protocol, which Triton's clients speak.
ServicePtr MakeInferenceService(const Backend& backend, const std::atomic<bool>& ready);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_SERVICES_H_
