#include "server/rpc/heartbeat.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server_builder.h>
#include <gtest/gtest.h>

#include <semaphore>

namespace lossd::server {
namespace {

struct Listener final : grpc::CallbackGenericService {
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    calls.release();
    return CallbackGenericService::CreateReactor(context);
  }

  std::counting_semaphore<> calls{0};
};

TEST(Heartbeat, ReachesAServerWithNoPortAgainAndAgain) {
  Listener listener;
  const auto server =
      grpc::ServerBuilder().RegisterCallbackGenericService(&listener).BuildAndStart();
  const std::jthread heartbeat = StartHeartbeat(*server);
  for (int beat = 0; beat < 2; ++beat)
    ASSERT_TRUE(listener.calls.try_acquire_for(std::chrono::minutes(1)));
}

}  // namespace
}  // namespace lossd::server
