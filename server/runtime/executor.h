#ifndef LOSSD_SERVER_RUNTIME_EXECUTOR_H_
#define LOSSD_SERVER_RUNTIME_EXECUTOR_H_

#include <chrono>
#include <optional>
#include <vector>

#include "server/runtime/phase.h"
#include "server/runtime/schedule.h"

namespace lossd::server {

// Runs a Schedule, a stage at a time. Advance may run for different sites at once; the rest only
// between stages.
class Executor {
 public:
  struct Site {
    std::vector<BufferPtr> buffers;  // All that a transfer may touch.
    Scratch scratch;
    std::vector<BufferPtr> downloads;  // What the host is to fetch once all is done.
  };

  // By their slots. Each is set once its stage has ended.
  using Words = std::vector<std::optional<int64_t>>;

  Executor(Schedule schedule, std::vector<Site> sites, size_t words);

  // Goes on with a schedule of the same steps, made anew with what has been read.
  void Reload(Schedule schedule) { schedule_ = std::move(schedule); }

  bool IsDone() const { return step_ == schedule_.size(); }
  bool IsLastStage() const { return step_ + 1 == schedule_.size(); }
  bool HasWork(int site) const;
  const Words& words() const { return words_; }

  // Does a site's share of the stage, in a task on its device. A lone site does not wait for a
  // stage that reads no word, unless it is the last; so go on with the next in the same task.
  Result<TaskState> Advance(int site, Device& device, const Cancellation& cancellation,
                            Stream& stream);

  void NextStage();

  // Lets go of the buffers. Only the words are of use after that.
  void Release() { sites_.clear(); }

 private:
  using Clock = std::chrono::steady_clock;

  struct Progress {
    bool has_fetched = false;
    size_t loop = 0;
    int64_t turn = 0;
  };

  // A site's turns of a Repeat, since it last waited for its device.
  struct Burst {
    int turns = 0;
    Clock::time_point since;
  };

  const Stage& stage() const;
  void EnterTurn();
  BufferRange Locate(int site, const void* address, int64_t bytes) const;
  Status Fetch(int site, Device& device) const;
  TaskState Launch(int site, const Device& device, const Cancellation& cancellation,
                   Stream& stream);

  Schedule schedule_;
  std::vector<Site> sites_;
  Words words_;
  size_t step_ = 0;
  int64_t turn_ = 0;           // If the step is a Repeat:
  std::vector<Stage> stages_;  // that turn's stages,
  size_t stage_ = 0;           // and which of them is running.
  std::vector<Progress> progress_;
  std::vector<Burst> bursts_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RUNTIME_EXECUTOR_H_
