// The files of one checkpoint. These wait for the disk.

#ifndef LOSSD_SERVER_CHECKPOINTS_SNAPSHOT_H_
#define LOSSD_SERVER_CHECKPOINTS_SNAPSHOT_H_

#include "common/safetensors.h"
#include "server/checkpoints/data_dir.h"
#include "server/checkpoints/manifest.h"

namespace lossd::server {

// Writes and syncs the files, into a folder that exists. It lets steps go on as soon as it has read
// the tensors.
Status WriteSnapshot(Still still, Manifest::Setting setting, const Path& folder,
                     const Cancellation& cancellation);

// Of a folder's files, it reads and checks this one alone.
Result<Manifest> ReadManifest(const Path& folder);

// The files, mapped.
struct Snapshot {
  Manifest manifest;
  TensorMap residents;
  TensorMap state;
};

// Checks every byte, and that the manifest's entries fit the tensors.
Result<Snapshot> ReadSnapshot(const Path& folder);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_SNAPSHOT_H_
