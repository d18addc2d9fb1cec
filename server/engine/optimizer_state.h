#ifndef LOSSD_SERVER_ENGINE_OPTIMIZER_STATE_H_
#define LOSSD_SERVER_ENGINE_OPTIMIZER_STATE_H_

#include "server/engine/task.h"

namespace lossd::server {

// proto/lossd/v1/training.proto documents the fields.
struct NewState {
  ResidentRef parameter;
  int64_t steps = 0;
  std::map<std::string, ResidentRef> tensors;
  std::vector<std::string> keep;
  std::vector<std::string> set_aside;
};

struct LoadStateRequest {
  std::string group;
  std::vector<NewState> states;
  std::string lease;
  std::optional<int64_t> recorded_steps;
};

// `done` gets what was set aside. No call, step or checkpoint sees a part of the change.
void LoadOptimizerState(const Engine& engine, const LoadStateRequest& request,
                        const Cancellation& cancellation, Done<std::vector<Resident>> done);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_OPTIMIZER_STATE_H_
