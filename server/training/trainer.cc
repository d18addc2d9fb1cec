#include "server/training/trainer.h"

#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/framework/op.h"
#include "server/training/round.h"

namespace lossd::server {
namespace {

constexpr int kMostRanks = 4096;
constexpr size_t kMostParameters = 4096;
constexpr double kDefaultTimeoutSeconds = 300;
constexpr double kMostTimeoutSeconds = 7 * 24 * 3600;
constexpr auto kWatchPeriod = std::chrono::milliseconds(20);
constexpr char kLeaveFix[] =
    "to drop its optimizer state and start afresh, call leave_group() on the resident.";

void Send(Group::Replies replies) {
  for (auto& reply : replies) reply();
}

Violation GroupLost() {
  return {.reason = reason::kStateLost,
          .arguments = {"ticket"},
          .message =
              "the group is gone: the server restarted or restored a checkpoint, this is "
              "another server, or its parameters have left it.",
          .fix = "get the parameters by name, join again, and go on from the group's step."};
}

Violation ShuttingDown() {
  return {.reason = reason::kShuttingDown,
          .message = "the server is shutting down, so this rank cannot wait for its turn.",
          .fix = "resume once it is back."};
}

Violation BadParameter(const char* why, const Resident& resident, const std::string& problem,
                       const std::string& fix) {
  return {.reason = why,
          .arguments = {"parameters"},
          .message = absl::StrCat("the resident ", Quote(resident.name), " ", problem, "."),
          .fix = fix};
}

Violation Frozen(const Resident& resident) {
  return BadParameter(reason::kInvalidValue, resident, "is in no group, so has no optimizer state",
                      "join a group with it first.");
}

Status CheckJoin(const JoinRequest& request) {
  if (!request.lease.empty()) LOSSD_RETURN_IF_ERROR(CheckLeaseId(request.lease));
  if (request.ranks < 1 || request.ranks > kMostRanks) {
    return BadOption("ranks", absl::StrCat(request.ranks), absl::StrCat("from 1 to ", kMostRanks),
                     "give the number of trainer processes.");
  }
  if (request.rank < 0 || request.rank >= request.ranks) {
    return BadOption("rank", absl::StrCat(request.rank),
                     absl::StrCat("in [0, ", request.ranks, ")"), "count the ranks from 0.");
  }
  if (request.parameters.empty() || request.parameters.size() > kMostParameters) {
    return BadOption("parameters", absl::StrCat(request.parameters.size(), " residents"),
                     absl::StrCat("from 1 to ", kMostParameters), "list the residents to train.");
  }
  return Ok{};
}

Result<Settings> BindSettings(const Group& group, const Hyperparameters& given) {
  Settings settings;
  LOSSD_ASSIGN_OR_RETURN(const BoundOptions shared, group.optimizer().Bind(given.options));
  for (const auto& [incarnation, name] : group.parameters()) settings[name] = shared;
  for (auto [name, options] : given.overrides) {
    if (!settings.contains(name)) {
      return Violation{.reason = reason::kTensorNotFound,
                       .arguments = {"overrides"},
                       .message = "the group has no parameter " + Quote(name) + ".",
                       .fix = "name one of the residents that it trains."};
    }
    options.insert(given.options.begin(), given.options.end());
    LOSSD_ASSIGN_OR_RETURN(settings[name], group.optimizer().Bind(options));
  }
  return settings;
}

Result<Group::Clock::duration> TimeoutOf(double seconds) {
  if (seconds >= 0 && seconds <= kMostTimeoutSeconds) {
    return std::chrono::round<Group::Clock::duration>(
        std::chrono::duration<double>(seconds == 0 ? kDefaultTimeoutSeconds : seconds));
  }
  return BadOption("timeout", FormatValue(seconds), "from 0 to a week", "give it in seconds.");
}

}  // namespace

Status CheckTrainable(const Resident& resident) {
  LOSSD_RETURN_IF_ERROR(CheckWritable(resident, "trained"));
  if (!IsFloat(resident.dtype) || resident.dtype == DType::kFloat64) {
    return BadParameter(
        reason::kDTypeMismatch, resident,
        absl::StrCat("is ", std::string(DTypeName(resident.dtype)), ", which cannot be trained"),
        "use float32, bfloat16 or float16.");
  }
  if (resident.devices.size() == 1) return Ok{};
  return BadParameter(reason::kDeviceMismatch, resident, "is replicated, so cannot be trained",
                      "move it to one device.");
}

Trainer::Trainer(Store& store, DeviceTimes& times) : store_(store), times_(times) {
  store_.OnRemoval([this](const Resident& resident) { Forget(resident); });
}

Trainer::~Trainer() {
  store_.OnRemoval(nullptr);
  Close();
}

Result<Group*> Trainer::Find(const std::string& id) {
  const auto found = groups_.find(id);
  if (found == groups_.end()) return GroupLost();
  return &found->second;
}

void Trainer::Join(JoinRequest request, const Cancellation& cancellation, Done<Ticket> done) {
  if (Status status = CheckJoin(request); !status.ok()) return done(std::move(status).error());
  const std::vector<std::string> names = NamesIn(request.parameters);
  store_.access().Acquire(Access::Mode::kChange, names, cancellation,
                          [this, request = std::move(request),
                           done = std::move(done)](Result<Access::Grant> grant) mutable {
                            if (!grant.ok()) return done(std::move(grant).error());
                            Lock lock(mutex_);
                            Result<Ticket> ticket = JoinNow(request);
                            Group::Replies replies = std::exchange(replies_, {});
                            lock.unlock();
                            grant->reset();
                            Send(std::move(replies));
                            done(std::move(ticket));
                          });
}

Result<Ticket> Trainer::JoinNow(const JoinRequest& request) {
  LOSSD_ASSIGN_OR_RETURN(const Optimizer* const optimizer, FindOptimizer(request.optimizer));
  std::vector<Resident> residents;
  std::string id;
  for (const ResidentRef& ref : request.parameters) {
    LOSSD_ASSIGN_OR_RETURN(const StoredPtr stored, store_.Find(ref, "parameters"));
    const Resident& resident = residents.emplace_back(stored->info);
    LOSSD_RETURN_IF_ERROR(CheckTrainable(resident));
    if (resident.group.empty()) continue;
    LOSSD_ASSIGN_OR_RETURN(const Group* const group, Find(resident.group));
    if (&group->optimizer() != optimizer) {
      return BadParameter(
          reason::kRanksDisagree, resident,
          absl::StrCat("is trained with ", group->optimizer().name, ", not ", optimizer->name),
          kLeaveFix);
    }
    if (!id.empty() && id != resident.group) {
      return BadParameter(reason::kRanksDisagree, resident,
                          "is in another group than the parameters before it", kLeaveFix);
    }
    id = resident.group;
  }
  if (id.empty()) id = store_.NewId();
  Group& group = groups_.try_emplace(id, id, *optimizer, 0, &store_, replies_).first->second;
  const Result<int64_t> epoch =
      group.Join(request.rank, request.ranks, request.lease, store_.bookkeeping());
  if (!epoch.ok()) {
    if (group.parameters().empty() && !group.in_round()) groups_.erase(id);
    return epoch.error();
  }
  std::erase(taken_, id);
  if (!request.lease.empty()) {
    store_.TouchLease(request.lease);
    cadences_[request.lease].Join(id);
  }
  for (const Resident& resident : residents) {
    const auto enter = [&](StoredTensor& tensor) -> Status {
      tensor.info.group = id;
      return Ok{};
    };
    // One that has just been deleted has left again.
    if (store_.Change(resident.ref(), enter).ok()) group.AddParameter(resident);
  }
  return Ticket{id, group.steps(), request.rank, *epoch};
}

void Trainer::Change(const ResidentRef& ref, std::function<Status(StoredTensor&)> change,
                     const Cancellation& cancellation, Done<Ok> done) {
  store_.access().Acquire(Access::Mode::kChange, {ref.name}, cancellation,
                          [this, ref, change = std::move(change),
                           done = std::move(done)](Result<Access::Grant> grant) mutable {
                            if (!grant.ok()) return done(std::move(grant).error());
                            Resident before;
                            const Result<StoredPtr> after =
                                store_.Change(ref, [&](StoredTensor& tensor) {
                                  before = tensor.info;
                                  return change(tensor);
                                });
                            if (after.ok() && (*after)->info.group.empty()) Forget(before);
                            grant->reset();
                            done(after.ok() ? Status(Ok{}) : after.error());
                          });
}

void Trainer::Leave(const ResidentRef& ref, const Cancellation& cancellation, Done<Ok> done) {
  const auto leave = [](StoredTensor& tensor) -> Status {
    tensor.info.group.clear();
    tensor.optimizer = {};
    return Ok{};
  };
  Change(ref, leave, cancellation, std::move(done));
}

void Trainer::ResetState(const ResidentRef& ref, int64_t steps,
                         const std::vector<std::string>& keep, const Cancellation& cancellation,
                         Done<Ok> done) {
  if (steps < 0 || steps >= kTooLarge)
    return done(BadOption("steps", absl::StrCat(steps), "a count", "give 0 for a fresh state."));
  const auto reset = [steps,
                      kept = std::set(keep.begin(), keep.end())](StoredTensor& tensor) -> Status {
    if (tensor.info.group.empty()) return Frozen(tensor.info);
    tensor.optimizer.steps = steps;
    std::erase_if(tensor.optimizer.tensors,
                  [&](const auto& entry) { return !kept.contains(entry.first); });
    return Ok{};
  };
  Change(ref, reset, cancellation, std::move(done));
}

void Trainer::Forget(const Resident& resident) {
  Lock lock(mutex_);
  const Result<Group*> group = Find(resident.group);
  if (!group.ok()) return;
  (*group)->RemoveParameter(resident);
  Group::Replies replies = Advance(resident.group);
  lock.unlock();
  Send(std::move(replies));
}

Result<Gradients> Trainer::GradientsOf(const Ticket& ticket) {
  const Lock lock(mutex_);
  LOSSD_ASSIGN_OR_RETURN(const Group* const group, Find(ticket.group));
  return group->GradientsOf(ticket);
}

Status Trainer::SetGradients(const Ticket& ticket, Gradients gradients) {
  const Lock lock(mutex_);
  LOSSD_ASSIGN_OR_RETURN(Group* const group, Find(ticket.group));
  LOSSD_RETURN_IF_ERROR(group->SetGradients(ticket, std::move(gradients)));
  const auto cadence = cadences_.find(group->ClientOf(ticket));
  if (cadence != cadences_.end()) cadence->second.Backward();
  return Ok{};
}

Status Trainer::ZeroGrad(const Ticket& ticket, const std::vector<std::string>& names) {
  const std::set<std::string> named(names.begin(), names.end());
  const Lock lock(mutex_);
  LOSSD_ASSIGN_OR_RETURN(Group* const group, Find(ticket.group));
  return group->ZeroGrad(ticket, named);
}

void Trainer::Arrive(const Ticket& ticket, const std::optional<Hyperparameters>& step,
                     double timeout_seconds, Waiter waiter) {
  Lock lock(mutex_);
  const auto arrive = [&]() -> Status {
    LOSSD_ASSIGN_OR_RETURN(Group* const group, Find(ticket.group));
    group->Expire();  // So that an arrival which was given up is not taken for this one.
    LOSSD_ASSIGN_OR_RETURN(const auto timeout, TimeoutOf(timeout_seconds));
    std::optional<Settings> settings;
    if (step) {
      LOSSD_ASSIGN_OR_RETURN(settings, BindSettings(*group, *step));
    }
    group->Arrive(ticket, std::move(settings), timeout, std::move(waiter));
    return Ok{};
  };
  const Status arrived = arrive();
  Group::Replies replies = Advance(ticket.group);
  stepped_.notify_one();
  lock.unlock();
  if (!arrived.ok()) waiter.answer(arrived.error());
  Send(std::move(replies));
}

Group::Replies Trainer::Advance(const std::string& id) {
  const auto found = groups_.find(id);
  if (found == groups_.end()) return {};
  Group& group = found->second;
  const bool ranks_wait = group.Expire();
  if (group.parameters().empty() && !group.in_round() && !is_restoring_) {
    group.Dismiss(Error{{GroupLost()}});
    for (auto& [lease, cadence] : cadences_) cadence.Forget(id);
    groups_.erase(found);
  } else if (std::optional<Round> round = group.StartRound([&] { return MayStep(group); })) {
    auto finish = [this, &group](const Round& finished, Result<Outcome> outcome) {
      const Lock lock(mutex_);
      if (finished.step && outcome.ok()) {
        for (const std::string& lease : group.Clients())
          cadences_[lease].Step(finished.group, Cadence::Clock::now());
        for (const Round::Parameter& parameter : finished.parameters)
          store_.CountChange(parameter.ref.name);
      }
      group.FinishRound(finished, std::move(outcome));
      stepped_.notify_one();
      return Advance(finished.group);
    };
    replies_.emplace_back([this, round = *std::move(round), finish]() mutable {
      RunRound(store_, times_, std::move(round), finish);
    });
  } else if (closed_) {
    group.Dismiss(Error{{ShuttingDown()}});
  } else if (ranks_wait) {
    watch_.RunBy(Timer::Clock::now() + kWatchPeriod);
  }
  return std::exchange(replies_, {});
}

void Trainer::AdvanceAll(Lock lock) {
  Group::Replies replies;
  for (auto next = groups_.begin(); next != groups_.end();) {
    const std::string id = next++->first;
    std::ranges::move(Advance(id), std::back_inserter(replies));
  }
  lock.unlock();
  Send(std::move(replies));
}

std::map<std::string, std::set<std::string>> Trainer::Clients() {
  const Lock lock(mutex_);
  std::map<std::string, std::set<std::string>> clients;
  for (const auto& [id, group] : groups_) clients[id] = group.Clients();
  return clients;
}

std::vector<Group::Holding> Trainer::Holdings() {
  const Lock lock(mutex_);
  std::vector<Group::Holding> holdings;
  for (const auto& [id, group] : groups_) group.AddHoldings(holdings);
  return holdings;
}

void Trainer::DropGradientsOf(const std::string& lease) {
  Lock lock(mutex_);
  cadences_.erase(lease);
  for (auto& [id, group] : groups_) group.DropGradientsOf(lease);
  AdvanceAll(std::move(lock));
}

void Trainer::RemoveClient(const std::string& lease) {
  Lock lock(mutex_);
  cadences_.erase(lease);
  for (auto& [id, group] : groups_) group.RemoveClient(lease);
  AdvanceAll(std::move(lock));
}

void Trainer::Close() {
  Lock lock(mutex_);
  closed_ = true;
  AdvanceAll(std::move(lock));
}

Result<GroupState> Trainer::StateOf(const Resident& parameter) {
  if (parameter.group.empty()) return Frozen(parameter);
  const Lock lock(mutex_);
  LOSSD_ASSIGN_OR_RETURN(const Group* const group, Find(parameter.group));
  return GroupState{&group->optimizer(), group->steps()};
}

}  // namespace lossd::server
