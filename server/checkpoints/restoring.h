#ifndef LOSSD_SERVER_CHECKPOINTS_RESTORING_H_
#define LOSSD_SERVER_CHECKPOINTS_RESTORING_H_

#include "server/checkpoints/snapshot.h"
#include "server/devices/pools.h"
#include "server/jobs/job.h"

namespace lossd::server {

// Gives a job a snapshot's residents, in the memory of those that they replace wherever that fits.
// It waits for their calls and steps. A failure changes nothing, unless a device fails while it is
// written to: the job is then suspended.
Status Restore(const Snapshot& snapshot, const Pools& pools, Job& job, const Authority& authority,
               const Cancellation& cancellation);

// What the requests of a job get, once a restore that failed for `cause` has left it unfit.
Error Suspension(const Job& job, const Error& cause);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_RESTORING_H_
