#ifndef LOSSD_SERVER_CHECKPOINTS_CHECKPOINTS_H_
#define LOSSD_SERVER_CHECKPOINTS_CHECKPOINTS_H_

#include <deque>
#include <functional>
#include <future>

#include "server/checkpoints/job_checkpoints.h"
#include "server/runtime/timers.h"

namespace lossd::server {

// The checkpoints of all jobs. A job's tasks run in order, on a thread of their own that also calls
// each `done`, so no job waits for another. Thread-safe. Destruction waits for the tasks.
class Checkpoints {
 public:
  template <class T>
  using Done = absl::AnyInvocable<void(Result<T>)>;

  // Restores each job's newest checkpoint. A job for which that fails is suspended; but if the
  // default job is the only one, so does this fail. Then it saves what has changed at each
  // `interval`, unless that is zero, and calls `on_failure` whenever it cannot.
  static Result<std::unique_ptr<Checkpoints>> Open(
      const Pools& pools, Jobs& jobs, std::unique_ptr<DataDir> data_dir,
      std::chrono::milliseconds interval, std::function<void()> on_failure = [] {});
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  ~Checkpoints();

  // Gives `done` the result of work(the job's JobCheckpoints), unless it is cancelled first.
  template <class Work, class Finish>
  void Run(const JobPtr& job, const Cancellation& cancellation, const Work& work,
           const Finish& done) {
    Submit(job, [=](JobCheckpoints& checkpoints) {
      const Status wanted = cancellation.Check();
      done(wanted.ok() ? work(checkpoints) : wanted.error());
    });
  }

  // It waits for no save.
  void List(const std::string& job, Done<std::vector<Checkpoint>> done);

  // For a server that stops: ends the timer, and saves every job that needs it.
  Status SaveAll();

 private:
  using Task = absl::AnyInvocable<void(JobCheckpoints&)>;

  struct Lane {
    JobCheckpoints checkpoints;
    std::deque<Task> tasks;
    bool is_running = false;
    bool is_due = false;
    std::stop_source timed_wait;  // A timed save steps back for a request, which it may wait for.
  };

  Checkpoints(const Pools& pools, Jobs& jobs, std::unique_ptr<DataDir> data_dir,
              std::chrono::milliseconds interval, std::function<void()> on_failure);

  Status StartJobs();
  void Submit(const JobPtr& job, Task task);
  // These need the lock.
  Lane& LaneOf(const JobPtr& job);
  void Wake(Lane& lane);
  void Spawn(absl::AnyInvocable<void()> work);

  void Work(Lane& lane);
  void Tick();
  void StopTimer();

  const Pools& pools_;
  Jobs& jobs_;
  const std::unique_ptr<DataDir> data_dir_;
  const std::chrono::milliseconds interval_;
  const std::function<void()> on_failure_;
  std::mutex mutex_;
  std::map<std::string, Lane> lanes_;
  std::vector<std::future<void>> threads_;
  bool is_timed_ = true;
  Timer timer_{[this] { Tick(); }};
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_CHECKPOINTS_H_
