#include "server/runtime/phase.h"

#include <atomic>
#include <chrono>
#include <utility>

namespace lossd::server {
namespace {

// After this long, a phase's next task on a device lets others go first.
constexpr auto kSlice = std::chrono::milliseconds(10);

struct Joint {
  Cancellation cancellation;
  Phase::Join join;
  std::atomic<size_t> unfinished;  // Devices.
};

// What a phase has left to do on one device.
struct Lane {
  Device* device;
  std::deque<Phase::Task> tasks;
  std::shared_ptr<Joint> joint;
};

void Enqueue(Lane lane);

void TakeTurn(Lane lane, const DeviceTurn& turn) {
  const auto end = std::chrono::steady_clock::now() + kSlice;
  while (lane.tasks.front()(turn) == TaskState::kDone) {
    lane.tasks.pop_front();
    if (lane.tasks.empty()) {
      if (--lane.joint->unfinished == 0) std::exchange(lane.joint->join, nullptr)();
      return;
    }
    if (turn.ok() && std::chrono::steady_clock::now() >= end) break;
  }
  Enqueue(std::move(lane));
}

void Enqueue(Lane lane) {
  struct Queued {
    void End(const DeviceTurn& turn) {
      if (!ended.test_and_set()) TakeTurn(std::move(lane), turn);
    }

    Lane lane;
    std::atomic_flag ended;
  };
  Device& device = *lane.device;
  const Cancellation cancellation = lane.joint->cancellation;
  const auto queued = std::make_shared<Queued>(std::move(lane));
  auto give_up = [queued, cancellation] { queued->End(cancellation.Check().error()); };
  auto watch = std::make_unique<std::stop_callback<decltype(give_up)>>(cancellation.token, give_up);
  device.Submit(
      [queued, watch = std::move(watch)](Stream& stream) { queued->End(std::ref(stream)); });
}

}  // namespace

void Phase::Run(const Cancellation& cancellation, Join join) && {
  if (tasks_.empty()) return join();
  const auto joint = std::make_shared<Joint>(cancellation, std::move(join), tasks_.size());
  for (auto& [device, tasks] : tasks_) {
    Lane lane = {device, std::move(tasks), joint};
    const auto here = [&](Stream& stream) { TakeTurn(std::move(lane), std::ref(stream)); };
    if (!is_brief_ || !device->TryRunHere(here)) Enqueue(std::move(lane));
  }
}

void RunOnDevice(Device& device, const Cancellation& cancellation,
                 absl::AnyInvocable<void(const DeviceTurn&)> task) {
  Phase phase;
  phase.Add(device, [task = std::move(task)](const DeviceTurn& turn) mutable {
    task(turn);
    return TaskState::kDone;
  });
  std::move(phase).Run(cancellation, [] {});
}

}  // namespace lossd::server
