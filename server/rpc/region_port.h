#ifndef LOSSD_SERVER_RPC_REGION_PORT_H_
#define LOSSD_SERVER_RPC_REGION_PORT_H_

#include <list>
#include <memory>
#include <string>
#include <thread>

#include "common/descriptor.h"
#include "server/rpc/regions.h"

namespace lossd::server {

// The side socket, on a thread of its own. Each connection to it shares one region, while it lasts.
class RegionPort {
 public:
  // `address` is the gRPC server's, which must be listening there. An empty `token` is none.
  static Result<std::unique_ptr<RegionPort>> Start(const std::string& address, std::string token,
                                                   int max_regions, const Pools& pools,
                                                   Regions& regions);

  RegionPort(const RegionPort&) = delete;
  RegionPort& operator=(const RegionPort&) = delete;
  ~RegionPort();

 private:
  struct Client {
    Descriptor socket;
    std::string key;  // Empty until it has shared its region.
    int64_t bytes = 0;
  };

  RegionPort(Descriptor listener, std::string path, std::string token, int max_regions,
             const Pools& pools, Regions& regions);

  void Serve();
  void Accept();
  bool Register(Client& client);
  void Drop(std::list<Client>::iterator client);

  const Descriptor listener_;
  const Descriptor stop_;
  const std::string path_;
  const std::string token_;
  const int max_regions_;
  const Pools& pools_;
  Regions& regions_;
  std::list<Client> clients_;
  int64_t mapped_bytes_ = 0;
  std::thread thread_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_REGION_PORT_H_
