#ifndef LOSSD_SERVER_TRAINING_ROUND_H_
#define LOSSD_SERVER_TRAINING_ROUND_H_

#include "server/devices/device_times.h"
#include "server/training/group.h"

namespace lossd::server {

// `finish` gets the round back, with each parameter's sum as its only part. It runs once, on any
// thread, while a step still has the parameters to itself; what it returns runs after that.
using FinishRound = absl::AnyInvocable<Group::Replies(const Round&, Result<Outcome>)>;

// Does a round's work on its parameters' devices: the sums, and then the updates and the norms. A
// step changes nothing unless every device has the memory for it, and a rank still waits for it. If
// a device fails after that, every parameter is marked as lost.
void RunRound(Store& store, DeviceTimes& times, Round round, FinishRound finish);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_ROUND_H_
