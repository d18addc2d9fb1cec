#include "server/rpc/heartbeat.h"

#include <grpcpp/generic/generic_stub.h>

#include <chrono>
#include <condition_variable>
#include <future>
#include <mutex>

namespace lossd::server {
namespace {

constexpr auto kInterval = std::chrono::milliseconds(500);

// No service has the method, so it is in no metric and no log.
void Beat(grpc::GenericStub& stub) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kInterval);
  const grpc::Slice nothing;
  const grpc::ByteBuffer request(&nothing, 1);
  grpc::ByteBuffer response;
  const auto answered = std::make_shared<std::promise<void>>();
  stub.UnaryCall(&context, "/heartbeat", {}, &request, &response,
                 [answered](const grpc::Status& /*unimplemented*/) { answered->set_value(); });
  answered->get_future().wait();
}

}  // namespace

std::jthread StartHeartbeat(grpc::Server& server) {
  return std::jthread([channel = server.InProcessChannel({})](const std::stop_token& stop) {
    grpc::GenericStub stub(channel);
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    while (!stopped.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); }))
      Beat(stub);
  });
}

}  // namespace lossd::server
