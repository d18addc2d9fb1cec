// What the requests that make or change residents share: work on devices, and then a commit.

#ifndef LOSSD_SERVER_ENGINE_TASK_H_
#define LOSSD_SERVER_ENGINE_TASK_H_

#include <functional>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "server/engine/request.h"

namespace lossd::server {

// Runs once: before the function that it is given to returns, or later on a device's thread.
template <class T>
using Done = absl::AnyInvocable<void(Result<T>)>;

struct Fill {
  Device* device;
  std::function<Status(Stream&)> write;
};

// Work that has been checked and admitted.
template <class T>
struct Task {
  std::vector<Fill> fills;
  std::function<Result<T>()> commit;  // Changes the store, once all of those have succeeded.
  bool is_in_place = false;           // Then no cancellation stops it halfway.
};

// The fills are destroyed before `done` runs.
void RunFills(const Engine& engine, std::vector<Fill> fills, const Cancellation& cancellation,
              Done<Ok> done);

template <class T>
void StartTask(const Engine& engine, Result<Task<T>> task, Cancellation cancellation,
               Done<T> done) {
  if (!task.ok()) return done(std::move(task).error());
  if (task->is_in_place) cancellation = {};
  auto conclude = [commit = std::exchange(task->commit, nullptr),
                   done = std::move(done)](Status filled) mutable {
    Result<T> result = filled.ok() ? commit() : std::move(filled).error();
    commit = nullptr;  // Frees what it held before the client hears back.
    done(std::move(result));
  };
  RunFills(engine, std::move(task->fills), cancellation, std::move(conclude));
}

enum class Holding : uint8_t {
  kStill,  // No step or edit changes the residents.
  kAlone,  // Nor does any call, download or checkpoint see them.
};

void Hold(const Engine& engine, Holding holding, std::vector<std::string> names,
          const Cancellation& cancellation, Done<std::shared_ptr<void>> done);

// Holds the named residents from before `prepare` until after the commit.
template <class T>
void StartHolding(const Engine& engine, Holding holding, std::vector<std::string> names,
                  std::function<Result<Task<T>>()> prepare, const Cancellation& cancellation,
                  Done<T> done) {
  auto start = [engine, prepare = std::move(prepare), cancellation,
                done = std::move(done)](Result<std::shared_ptr<void>> hold) mutable {
    if (!hold.ok()) return done(std::move(hold).error());
    StartTask<T>(engine, prepare(), cancellation,
                 [hold = *std::move(hold), done = std::move(done)](Result<T> result) mutable {
                   hold.reset();
                   done(std::move(result));
                 });
  };
  Hold(engine, holding, std::move(names), cancellation, std::move(start));
}

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_TASK_H_
