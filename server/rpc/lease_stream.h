#ifndef LOSSD_SERVER_RPC_LEASE_STREAM_H_
#define LOSSD_SERVER_RPC_LEASE_STREAM_H_

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <mutex>
#include <set>
#include <string>

#include "lossd/v1/residents.pb.h"
#include "server/engine/request.h"

namespace lossd::server {

// The open HoldLease calls. Thread-safe.
class LeaseStreams {
 public:
  using Reactor = grpc::ServerWriteReactor<grpc::ByteBuffer>;

  // Holds the lease until the call ends. The reactor deletes itself.
  Reactor* Open(const Result<Engine>& engine, const v1::HoldLeaseRequest& request);

  // Ends every call, present and future, so that a shutdown need not wait for them.
  void Close();

 private:
  class Stream;

  // Whoever removes a stream from `open_` finishes it.
  bool Remove(Stream* stream);

  std::mutex mutex_;
  std::set<Stream*> open_;
  bool closed_ = false;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_LEASE_STREAM_H_
