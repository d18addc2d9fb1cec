// Kernels of many parameters that are launched as one, so that a round's launches and waits do not
// grow with its parameters. Prepare takes the memory, so that only a device's failure can stop Run.

#ifndef LOSSD_SERVER_TRAINING_BATCHES_H_
#define LOSSD_SERVER_TRAINING_BATCHES_H_

#include <vector>

#include "server/devices/device.h"

namespace lossd::server {

// Updates of one rule and width, and the fills that they need first.
class UpdateBatch {
 public:
  void Add(const Kernel& kernel);
  Status Prepare(Device& device);
  Status Run(Stream& stream) const;

 private:
  std::vector<Kernel> kernels_;
  std::vector<kernels::UpdateList::Part> parts_;
  kernels::UpdateList list_;
  BufferPtr uploaded_;
};

// The norms of gradients whose first shards are on one device.
class NormBatch {
 public:
  // `squares` has a float for each row, shard by shard. The first has room for the others' too,
  // after its own `first_rows`. Run writes `norm`.
  void Add(std::vector<BufferPtr> squares, int64_t first_rows, float& norm);
  Status Prepare(Device& device);
  Status Run(Stream& stream) const;

 private:
  struct Entry {
    std::vector<BufferPtr> squares;
    int64_t first_rows;
    float* norm;
  };

  std::vector<Entry> entries_;
  BufferPtr uploaded_;
  BufferPtr sums_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_BATCHES_H_
