#ifndef LOSSD_CLIENT_CPP_REGIONS_H_
#define LOSSD_CLIENT_CPP_REGIONS_H_

#include <atomic>
#include <chrono>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/cuda_context.h"
#include "common/side_socket.h"

namespace lossd::client {

// Memory that is shared with the server for as long as this lives.
struct Region {
  Mapping memory;
  Descriptor socket;
  std::string key;
  const CudaContext* gpu = nullptr;  // Null if the memory is the host's.
  bool has_held_results = false;     // Which the program's kernels may read after it drops them.
  // Set once its request has succeeded. Until then, the server may be using it.
  bool is_reusable = false;
};

// Keeps regions for later requests, since a new one costs more than a stream. Thread-safe. It must
// be owned by a shared_ptr.
class Regions : public std::enable_shared_from_this<Regions> {
 public:
  Regions(const std::string& address, std::string authorization)
      : side_socket_(SideSocketOf(address)), authorization_(std::move(authorization)) {}

  // Whether it is worth asking for one, on that GPU or else on the host.
  bool AreOffered(const CudaContext* gpu = nullptr);

  // Null if the server shares no such memory, or no more. It comes back when its last copy is
  // dropped.
  std::shared_ptr<Region> Borrow(int64_t bytes, const CudaContext* gpu = nullptr);

 private:
  std::optional<Region> TakeIdle(int64_t bytes, const CudaContext* gpu);
  std::optional<Region> Open(int64_t bytes, const CudaContext* gpu) const;
  void GiveUpOn(const CudaContext* gpu);
  void Return(Region region);

  const std::optional<sockaddr_un> side_socket_;
  const std::string authorization_;
  std::atomic<int> borrowed_ = 0;
  std::mutex mutex_;
  std::list<Region> idle_;  // Newest first.
  std::map<const CudaContext*, std::chrono::steady_clock::time_point> retry_at_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_CPP_REGIONS_H_
