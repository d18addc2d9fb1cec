#ifndef LOSSD_SERVER_RPC_REGIONS_H_
#define LOSSD_SERVER_RPC_REGIONS_H_

#include <map>
#include <mutex>
#include <string>

#include "lossd/v1/compute.pb.h"
#include "server/rpc/decode.h"

namespace lossd::server {

// The memory that clients have shared, by keys that nobody else can guess. Thread-safe.
class Regions {
 public:
  void Add(const std::string& key, SharedRegion region);
  // Requests that use it keep it mapped.
  void Remove(const std::string& key);

  // As the plain Decode, and finds the request's shared memory.
  Result<ComputeRequest> Decode(const v1::ComputeRequest& request, Framing framing) const;

 private:
  Result<SharedRegion> Find(const std::string& key, const std::string& blamed) const;
  Status Attach(const v1::Argument& proto, const std::string& name, Argument& argument) const;

  mutable std::mutex mutex_;
  std::map<std::string, SharedRegion> regions_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_REGIONS_H_
