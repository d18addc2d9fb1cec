#ifndef LOSSD_SERVER_RPC_TRAINING_SERVICE_H_
#define LOSSD_SERVER_RPC_TRAINING_SERVICE_H_

#include <grpcpp/grpcpp.h>

#include "server/training/trainer.h"

namespace lossd::server {

// lossd.v1.TrainingService.
std::unique_ptr<grpc::Service> MakeTrainingService(Trainer& trainer);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_TRAINING_SERVICE_H_
