#include "server/engine/task.h"

#include <map>

#include "common/macros.h"
#include "server/engine/admission.h"
#include "server/runtime/phase.h"

namespace lossd::server {
namespace {

struct Filling {
  Status Outcome(const Cancellation& cancellation) const {
    for (const Status& status : statuses) LOSSD_RETURN_IF_ERROR(status);
    return cancellation.Check();
  }

  std::vector<Fill> fills;
  std::vector<Status> statuses = std::vector<Status>(fills.size(), Ok{});
  std::map<Device*, std::shared_ptr<void>> loads;  // These count it on its devices.
};

// They are let go in the reverse order, and the job outlives its trainer's part.
struct Holds {
  JobPtr job;
  std::shared_ptr<void> checkpoints;
  Access::Grant grant;
};

}  // namespace

void RunFills(const Engine& engine, std::vector<Fill> fills, const Cancellation& cancellation,
              Done<Ok> done) {
  auto filling = std::make_unique<Filling>(std::move(fills));
  Phase phase;
  for (size_t i = 0; i < filling->fills.size(); ++i) {
    const Fill& fill = filling->fills[i];
    if (!filling->loads.contains(fill.device)) {
      Result<std::shared_ptr<void>> load = JoinQueue(*fill.device, engine.max_queued_calls);
      if (!load.ok()) return done(std::move(load).error());
      filling->loads[fill.device] = *std::move(load);
    }
    phase.Add(*fill.device, [&fill, &status = filling->statuses[i]](const DeviceTurn& turn) {
      status = turn.ok() ? fill.write(*turn) : turn.error();
      return TaskState::kDone;
    });
  }
  std::move(phase).Run(
      cancellation, [filling = std::move(filling), cancellation, done = std::move(done)]() mutable {
        Status status = filling->Outcome(cancellation);
        filling.reset();
        done(std::move(status));
      });
}

void Hold(const Engine& engine, Holding holding, std::vector<std::string> names,
          const Cancellation& cancellation, Done<std::shared_ptr<void>> done) {
  if (holding == Holding::kStill) {
    return engine.store().access().Acquire(Access::Mode::kHoldStill, std::move(names), cancellation,
                                           std::move(done));
  }
  engine.trainer().KeepOutCheckpoints([job = engine.job, names = std::move(names), cancellation,
                                       done = std::move(done)](std::shared_ptr<void> out) mutable {
    auto granted = [holds = std::make_shared<Holds>(job, std::move(out)), cancellation,
                    done = std::move(done)](Result<Access::Grant> grant) mutable {
      if (!grant.ok()) return done(std::move(grant).error());
      if (Status wanted = cancellation.Check(); !wanted.ok())
        return done(std::move(wanted).error());
      holds->grant = *std::move(grant);
      done(std::shared_ptr<void>(std::move(holds)));
    };
    job->store().access().Acquire(Access::Mode::kChange, std::move(names), cancellation,
                                  std::move(granted));
  });
}

}  // namespace lossd::server
