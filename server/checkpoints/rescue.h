#ifndef LOSSD_SERVER_CHECKPOINTS_RESCUE_H_
#define LOSSD_SERVER_CHECKPOINTS_RESCUE_H_

#include "server/checkpoints/data_dir.h"
#include "server/jobs/jobs.h"

namespace lossd::server {

// $XDG_STATE_HOME/lossd, by default ~/.local/state/lossd.
Result<Path> RescueHome();

// For a server without a --data_dir that stops. It saves the jobs that have trained named weights
// in a new folder there, and says how to go on from it. Of such folders, the last two are kept.
Status Rescue(const Pools& pools, Jobs& jobs);

// A rescue that has been used as a --data_dir is never removed.
void AdoptRescue(const Path& data_dir);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_RESCUE_H_
