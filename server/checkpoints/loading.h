// From files onto devices. These take time, and belong on no RPC thread or device's thread.

#ifndef LOSSD_SERVER_CHECKPOINTS_LOADING_H_
#define LOSSD_SERVER_CHECKPOINTS_LOADING_H_

#include "lossd/tensor.h"
#include "server/devices/pools.h"
#include "server/store/store.h"

namespace lossd::server {

// Finds a place for tensors that were on devices which this server may lack. Those that shared a
// device share one again, as far as its memory allows.
class Relocation {
 public:
  explicit Relocation(const Pools& pools) : pools_(pools) {}

  // Never empty. With no healthy device that has room, it gives one that will refuse.
  std::vector<Device*> DevicesFor(const std::vector<std::string>& former, int64_t bytes);

 private:
  Device* StandInFor(const std::string& former, int64_t bytes);

  const Pools& pools_;
  std::map<std::string, Device*> stand_ins_;
};

Result<BufferPtr> CopyTo(Device& device, const Tensor& tensor, const std::string& name);

// Puts `values` on each of `devices`, as the buffers of `tensor`.
Status Fill(NewTensor& tensor, const Tensor& values, const std::vector<Device*>& devices);

// Makes read-only residents of a safetensors file's tensors: all of them for "FILE", and one for
// "FILE:TENSOR". With a `pool`, they are replicated over it.
Status LoadReadOnly(const Pools& pools, Store& store, const std::string& source, const Pool* pool);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_LOADING_H_
