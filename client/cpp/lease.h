#ifndef LOSSD_CLIENT_CPP_LEASE_H_
#define LOSSD_CLIENT_CPP_LEASE_H_

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "client/cpp/connection.h"

namespace lossd::client {

// Keeps a client's unnamed tensors alive, and frees them on destruction. Thread-safe.
class Lease {
 public:
  explicit Lease(const Connection& connection);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  // The first call starts to hold the lease, so a client without unnamed tensors has no thread.
  const std::string& Id();

 private:
  void Hold();

  const Connection& connection_;
  const std::string id_;
  std::mutex mutex_;
  std::condition_variable stop_asked_;
  bool stopping_ = false;
  grpc::ClientContext* open_call_ = nullptr;
  std::thread holder_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_CPP_LEASE_H_
