// Ranks' gradients are added in the order of the ranks, but come in any. So all must be kept until
// the step, and a device may have room for only a few. The others wait in temporary files.

#ifndef LOSSD_SERVER_TRAINING_PARKING_H_
#define LOSSD_SERVER_TRAINING_PARKING_H_

#include "server/store/store.h"
#include "server/training/gradient.h"

namespace lossd::server {

// For a rank's new dense gradient of `parameter`, in a task on its device. It stays there if that
// leaves room for the step, or if no file can be written.
void ParkIfCrowded(Gradient& gradient, const StoredTensor& parameter);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_PARKING_H_
