// Between the store and the files of one checkpoint. These wait, for the disk and for steps.

#ifndef LOSSD_SERVER_CHECKPOINTS_SNAPSHOT_H_
#define LOSSD_SERVER_CHECKPOINTS_SNAPSHOT_H_

#include <filesystem>

#include "server/devices/pools.h"
#include "server/training/trainer.h"

namespace lossd::server {

// Writes and syncs the files, into a folder that exists. Steps wait while it reads the tensors.
Status WriteSnapshot(Store& store, Trainer& trainer, const std::filesystem::path& folder);

// Checks every file before it changes anything, and then inserts all the residents or none.
Status ReadSnapshot(const std::filesystem::path& folder, const Pools& pools, Store& store,
                    Trainer& trainer);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_SNAPSHOT_H_
