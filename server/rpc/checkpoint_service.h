#ifndef LOSSD_SERVER_RPC_CHECKPOINT_SERVICE_H_
#define LOSSD_SERVER_RPC_CHECKPOINT_SERVICE_H_

#include <grpcpp/grpcpp.h>

#include "server/checkpoints/checkpoints.h"

namespace lossd::server {

// lossd.v1.CheckpointService. With null `checkpoints`, every request is told to set --data_dir.
std::unique_ptr<grpc::Service> MakeCheckpointService(Checkpoints* checkpoints);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_CHECKPOINT_SERVICE_H_
