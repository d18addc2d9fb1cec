#ifndef LOSSD_SERVER_DEVICES_POOLS_H_
#define LOSSD_SERVER_DEVICES_POOLS_H_

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "server/devices/device.h"

namespace lossd::server {

struct Pool {
  bool Holds(const Device* device) const;

  // A device that has failed is out of its pools.
  std::vector<Device*> HealthyDevices() const;

  std::string name;
  std::vector<Device*> devices;  // Never empty.
};

// A server's devices and its pools of them. Neither changes, so it is thread-safe.
class Pools {
 public:
  // Gets a full name, such as "cpu:0", and how many CPU devices there will be in all.
  using DeviceMaker = std::function<Result<std::unique_ptr<Device>>(const std::string&, int)>;

  // From the text of --devices ("cpu:0,cpu:1") and --pools ("a=cpu:0;b=cpu:1").
  static Result<Pools> Make(std::string_view devices, std::string_view pools,
                            const DeviceMaker& make_device);

  // In the order in which a request that names none tries them: default, those declared, all.
  const std::vector<Pool>& pools() const { return pools_; }
  const Pool& default_pool() const { return pools_.front(); }
  const Pool& all() const { return pools_.back(); }

  // The GPUs that it should have had too. Set them before the pools are shared.
  const std::set<std::string>& missing() const { return missing_; }
  void AddMissing(const std::string& name) { missing_.insert(name); }

  // Both give null for an empty name. An unknown device is blamed on the argument `field`.
  Result<Device*> FindDevice(std::string_view name, std::string_view field) const;
  Result<const Pool*> FindPool(std::string_view name) const;

 private:
  Status Declare(const std::string& declaration);

  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<Pool> pools_;
  std::set<std::string> missing_;
};

std::vector<std::string> NamesOf(const std::vector<Device*>& devices);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_POOLS_H_
