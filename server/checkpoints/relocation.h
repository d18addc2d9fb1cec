#ifndef LOSSD_SERVER_CHECKPOINTS_RELOCATION_H_
#define LOSSD_SERVER_CHECKPOINTS_RELOCATION_H_

#include "server/checkpoints/manifest.h"
#include "server/devices/pools.h"

namespace lossd::server {

// Of every pool but "all".
PoolLayout LayoutOf(const Pools& pools);

// Finds a place for tensors that were on devices which this server may lack, or have in other
// pools. Each stays in its pools, and those that shared a device share one again, as far as its
// memory allows.
class Relocation {
 public:
  using Needs = absl::FunctionRef<int64_t(const Device*)>;

  // With no `former` layout, the pools are taken to be as they were.
  Relocation(const Pools& pools, PoolLayout former);

  // For a tensor that was whole on the `former` devices. `needs` gives the bytes that it would add
  // to a device. If none has room, a weight is sharded, and all else goes where it will be refused.
  Layout PlaceWhole(const std::vector<std::string>& former, const Tensor& values, Needs needs);

  // Over what is now the narrowest pool that had all the `former` devices.
  Layout PlaceShards(const std::vector<std::string>& former) const;

 private:
  struct Bounds {
    std::vector<Device*> devices;  // Never empty.
    bool are_declared = false;     // By --pools, which a tensor never leaves.
  };

  std::vector<Device*> DevicesFor(const std::vector<std::string>& former, Needs needs);
  Bounds BoundsOf(const std::string& former) const;
  std::vector<Device*> UndeclaredDevices() const;

  const Pools& pools_;
  const PoolLayout former_;
  std::map<std::string, Device*> stand_ins_;
};

// Fills a tensor with bytes of a mapped file. It takes time.
Status UploadMapped(ByteSpan bytes, const TensorMemory& to);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_RELOCATION_H_
