#include "server/checkpoints/checkpoints.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/macros.h"
#include "common/text.h"
#include "server/checkpoints/restoring.h"

namespace lossd::server {

Checkpoints::Checkpoints(const Pools& pools, Jobs& jobs, std::unique_ptr<DataDir> data_dir,
                         std::chrono::milliseconds interval, std::function<void()> on_failure)
    : pools_(pools),
      jobs_(jobs),
      data_dir_(std::move(data_dir)),
      interval_(interval),
      on_failure_(std::move(on_failure)) {}

Result<std::unique_ptr<Checkpoints>> Checkpoints::Open(const Pools& pools, Jobs& jobs,
                                                       std::unique_ptr<DataDir> data_dir,
                                                       std::chrono::milliseconds interval,
                                                       std::function<void()> on_failure) {
  std::unique_ptr<Checkpoints> opened(
      new Checkpoints(pools, jobs, std::move(data_dir), interval, std::move(on_failure)));
  LOSSD_RETURN_IF_ERROR(opened->StartJobs());
  if (interval.count() > 0) opened->timer_.RunBy(Timer::Clock::now() + interval);
  return opened;
}

Checkpoints::~Checkpoints() {
  StopTimer();
  threads_.clear();
}

Status Checkpoints::StartJobs() {
  LOSSD_ASSIGN_OR_RETURN(const std::vector<std::string> names, data_dir_->JobNames());
  std::multimap<JobCheckpoints::Precedence, std::string, std::greater<>> in_order;
  for (const std::string& name : names)
    in_order.emplace(LaneOf(jobs_.Reopen(name)).checkpoints.PrecedenceAtStart(), name);
  for (const auto& [precedence, name] : in_order) {
    JobCheckpoints& checkpoints = lanes_.at(name).checkpoints;
    if (Status started = checkpoints.Start(); !started.ok()) {
      if (names.size() == 1) return started;
      const Error suspension = Suspension(checkpoints.job(), started.error());
      spdlog::error("{}", suspension.Message());
      checkpoints.job().Suspend(suspension);
    }
    if (checkpoints.RemembersNothing()) lanes_.erase(name);
  }
  return Ok{};
}

void Checkpoints::List(const std::string& job, Done<std::vector<Checkpoint>> done) {
  const std::lock_guard lock(mutex_);
  Spawn([this, job, done = std::move(done)]() mutable { done(JobFolder(*data_dir_, job).List()); });
}

Status Checkpoints::SaveAll() {
  // By then every call has been cancelled, so a step that has not ended is on a device that hangs.
  constexpr auto kPatience = std::chrono::seconds(20);
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  StopTimer();
  const std::stop_source impatience;
  const auto start_saving = [&](const JobPtr& job) {
    std::packaged_task<Status(JobCheckpoints&)> save([&](JobCheckpoints& checkpoints) {
      return checkpoints.SaveIfNeeded({.waiting = {impatience.get_token()}});
    });
    std::future<Status> saved = save.get_future();
    Submit(job, std::move(save));
    return saved;
  };
  const auto await = [&](std::future<Status> save) {
    if (save.wait_until(deadline) == std::future_status::timeout) impatience.request_stop();
    return save.get();
  };
  std::map<JobPtr, std::future<Status>> saves;
  for (const JobPtr& job : jobs_.All()) saves[job] = start_saving(job);
  std::vector<JobPtr> failed;
  for (auto& [job, save] : saves) {
    if (!await(std::move(save)).ok()) failed.push_back(job);
  }
  // Alone, each may find the open files or the room on disk that it lacked beside the others.
  Error error;
  for (const JobPtr& job : failed) {
    const Status saved = await(start_saving(job));
    if (saved.ok()) continue;
    Violation& failure = error.violations.emplace_back(saved.error().violations[0]);
    if (failure.reason == Cancellation::kReason)
      failure.message = "one of its steps has not ended.";
    failure.message.insert(0, "the job " + Quote(job->name()) + " was not saved: ");
  }
  if (!error.violations.empty()) return error;
  return Ok{};
}

void Checkpoints::Submit(const JobPtr& job, Task task) {
  const std::lock_guard lock(mutex_);
  Lane& lane = LaneOf(job);
  lane.tasks.push_back(std::move(task));
  lane.timed_wait.request_stop();
  Wake(lane);
}

Checkpoints::Lane& Checkpoints::LaneOf(const JobPtr& job) {
  return lanes_.try_emplace(job->name(), JobCheckpoints(pools_, *data_dir_, job)).first->second;
}

void Checkpoints::Wake(Lane& lane) {
  if (!std::exchange(lane.is_running, true)) Spawn([this, &lane] { Work(lane); });
}

void Checkpoints::Spawn(absl::AnyInvocable<void()> work) {
  std::erase_if(threads_, [](const std::future<void>& thread) {
    return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  threads_.push_back(std::async(
      std::launch::async, [work = std::move(work)]() mutable { std::exchange(work, nullptr)(); }));
}

void Checkpoints::Work(Lane& lane) {
  std::unique_lock lock(mutex_);
  while (!lane.tasks.empty() || (lane.is_due && is_timed_)) {
    if (!lane.tasks.empty()) {
      Task task = std::move(lane.tasks.front());
      lane.tasks.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)(lane.checkpoints);
      lock.lock();
      if (!lane.is_due || !is_timed_) continue;
    }
    // With requests behind it, it goes ahead only if it need not wait.
    lane.timed_wait = {};
    if (!lane.tasks.empty()) lane.timed_wait.request_stop();
    const SaveOptions options = {Moment::kBetweenTurns, {lane.timed_wait.get_token()}};
    lock.unlock();
    const Status saved = lane.checkpoints.SaveIfNeeded(options);
    const bool stepped_back = !saved.ok() && saved.error().reason() == Cancellation::kReason;
    if (!saved.ok() && !stepped_back) {
      spdlog::error("job {}: no checkpoint was saved: {}", lane.checkpoints.job().name(),
                    saved.error().Message());
      on_failure_();
    }
    lock.lock();
    lane.is_due = stepped_back;
  }
  lane.is_running = false;
  if (lane.checkpoints.RemembersNothing()) lanes_.erase(std::string(lane.checkpoints.job().name()));
}

void Checkpoints::Tick() {
  const std::lock_guard lock(mutex_);
  if (!is_timed_) return;
  for (const JobPtr& job : jobs_.All()) {
    if (job->store().IsEmpty() && !lanes_.contains(job->name())) continue;
    Lane& lane = LaneOf(job);
    lane.is_due = true;
    Wake(lane);
  }
  timer_.RunBy(Timer::Clock::now() + interval_);
}

void Checkpoints::StopTimer() {
  const std::lock_guard lock(mutex_);
  is_timed_ = false;
  for (auto& [name, lane] : lanes_) lane.timed_wait.request_stop();
}

}  // namespace lossd::server
