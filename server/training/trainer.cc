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

// Gives `done` the result of `change`, which has the named residents to itself.
template <class T, class Change>
void ChangeAlone(Store& store, std::vector<std::string> names, const Cancellation& cancellation,
                 Change change, Trainer::Done<T> done) {
  auto granted = [change = std::move(change),
                  done = std::move(done)](Result<Access::Grant> grant) mutable {
    if (!grant.ok()) return done(std::move(grant).error());
    Result<T> result = change();
    grant->reset();
    done(std::move(result));
  };
  store.access().Acquire(Access::Mode::kChange, std::move(names), cancellation, std::move(granted));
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
  if (!request.seat.lease.empty()) LOSSD_RETURN_IF_ERROR(CheckLeaseId(request.seat.lease));
  if (request.seat.ranks < 1 || request.seat.ranks > kMostRanks) {
    return BadOption("ranks", absl::StrCat(request.seat.ranks),
                     absl::StrCat("from 1 to ", kMostRanks),
                     "give the number of trainer processes.");
  }
  if (request.seat.rank < 0 || request.seat.rank >= request.seat.ranks) {
    return BadOption("rank", absl::StrCat(request.seat.rank),
                     absl::StrCat("in [0, ", request.seat.ranks, ")"), "count the ranks from 0.");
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
  std::set<std::string_view> names;
  for (const auto& [incarnation, name] : group.parameters()) {
    names.insert(name);
    if (!given.only_overrides) settings[name] = {shared};
  }
  for (auto [name, own] : given.overrides) {
    if (!names.contains(name)) {
      return Violation{.reason = reason::kTensorNotFound,
                       .arguments = {"overrides"},
                       .message = "the group has no parameter " + Quote(name) + ".",
                       .fix = "name one of the residents that it trains."};
    }
    Setting& setting = settings[name] = {shared, own.dense, own.zeros_if_none, own.with_norm};
    if (own.options.empty()) continue;
    own.options.insert(given.options.begin(), given.options.end());
    LOSSD_ASSIGN_OR_RETURN(setting.options, group.optimizer().Bind(own.options));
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
  if (resident.devices.size() == 1 || !resident.shards.empty()) return Ok{};
  return BadParameter(reason::kDeviceMismatch, resident, "is replicated, so cannot be trained",
                      "move it to one device, or shard it.");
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

void Trainer::Join(JoinRequest request, const Cancellation& cancellation, Done<Joined> done) {
  if (Status status = CheckJoin(request); !status.ok()) return done(std::move(status).error());
  std::vector<std::string> names = NamesIn(request.parameters);
  auto join = [this, request = std::move(request)] { return JoinNow(request); };
  ChangeAlone<Joined>(store_, std::move(names), cancellation, std::move(join), std::move(done));
}

Result<std::string> Trainer::ChooseGroup(const std::vector<Resident>& parameters,
                                         const Optimizer& optimizer, bool take) {
  std::string id;
  for (const Resident& resident : parameters) {
    if (resident.group.empty()) continue;
    LOSSD_ASSIGN_OR_RETURN(const Group* const group, Find(resident.group));
    const bool fits = &group->optimizer() == &optimizer;
    if (fits && id.empty()) id = resident.group;
    if (take || id == resident.group) continue;
    return BadParameter(
        reason::kRanksDisagree, resident,
        fits ? "is in another group than the parameters before it"
             : absl::StrCat("is trained with ", group->optimizer().name, ", not ", optimizer.name),
        kLeaveFix);
  }
  return id;
}

Result<Joined> Trainer::JoinNow(const JoinRequest& request) {
  LOSSD_ASSIGN_OR_RETURN(const Optimizer* const optimizer, FindOptimizer(request.optimizer));
  Lock lock(mutex_);
  std::vector<Resident> residents;
  for (const ResidentRef& ref : request.parameters) {
    LOSSD_ASSIGN_OR_RETURN(const StoredPtr stored, store_.Find(ref, "parameters"));
    LOSSD_RETURN_IF_ERROR(CheckTrainable(residents.emplace_back(stored->info)));
  }
  LOSSD_ASSIGN_OR_RETURN(std::string id, ChooseGroup(residents, *optimizer, request.take));
  if (id.empty()) id = store_.NewId();
  Group& group = groups_.try_emplace(id, id, *optimizer, 0, &store_).first->second;
  const Result<int64_t> epoch = group.Join(request.seat, store_.bookkeeping());
  if (!epoch.ok()) {
    AdvanceOne(id, std::move(lock));  // Ends the group, if it is new.
    return epoch.error();
  }
  std::erase(taken_, id);
  if (!request.seat.lease.empty()) {
    store_.TouchLease(request.seat.lease);
    cadences_[request.seat.lease].Join(id);
  }
  for (const Resident& resident : residents) Enrol(resident, group);
  Joined joined = {{id, group.steps(), request.seat.rank, *epoch}, group.recorded_steps()};
  AdvanceAll(std::move(lock));  // Also ends the groups that have lost their last parameter.
  return joined;
}

void Trainer::Enrol(const Resident& resident, Group& group) {
  std::ignore = store_.Change(resident.ref(), [&](StoredTensor& tensor) -> Status {
    const auto other = groups_.find(tensor.info.group);
    if (other == groups_.end() || &other->second == &group) {
      group.Admit(tensor);
    } else {
      group.TakeFrom(other->second, tensor);
    }
    return Ok{};
  });
}

void Trainer::Leave(const ResidentRef& ref, const Cancellation& cancellation, Done<Ok> done) {
  const auto leave = [this, ref] { return LeaveNow(ref); };
  ChangeAlone<Ok>(store_, {ref.name}, cancellation, leave, std::move(done));
}

Status Trainer::LeaveNow(const ResidentRef& ref) {
  StoredTensor before;  // Its optimizer's state is freed after the lock is.
  const auto release = [&](StoredTensor& tensor) -> Status {
    before = tensor;
    if (const Result<Group*> group = Find(tensor.info.group); group.ok()) (*group)->Release(tensor);
    return Ok{};
  };
  Lock lock(mutex_);
  LOSSD_RETURN_IF_ERROR(store_.Change(ref, release));
  AdvanceOne(before.info.group, std::move(lock));
  return Ok{};
}

Status Trainer::RecordSteps(const std::string& group, int64_t steps) {
  const Lock lock(mutex_);
  LOSSD_ASSIGN_OR_RETURN(Group* const found, Find(group));
  found->RecordSteps(steps);
  for (const auto& [incarnation, name] : found->parameters()) store_.CountChange(name);
  return Ok{};
}

void Trainer::Forget(const Resident& resident) {
  Lock lock(mutex_);
  if (const Result<Group*> group = Find(resident.group); group.ok()) (*group)->Forget(resident);
  AdvanceOne(resident.group, std::move(lock));
}

Result<Gradients> Trainer::GradientsOf(const Ticket& ticket,
                                       const std::vector<std::string>& incarnations) {
  const Lock lock(mutex_);
  LOSSD_ASSIGN_OR_RETURN(Group* const group, Find(ticket.group));
  return group->GradientsOf(ticket, incarnations);
}

bool Trainer::HasSeveralRanks(const std::string& group) {
  const Lock lock(mutex_);
  const Result<Group*> found = Find(group);
  return found.ok() && (*found)->ranks() > 1;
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
  stepped_.notify_one();
  AdvanceOne(ticket.group, std::move(lock));
  if (!arrived.ok()) waiter.answer(arrived.error());
}

Group::Replies Trainer::Advance(const std::string& id) {
  const auto found = groups_.find(id);
  if (found == groups_.end()) return {};
  Group& group = found->second;
  const bool ranks_wait = group.Expire();
  if (group.parameters().empty() && !group.in_round() && !is_restoring_) {
    group.Dismiss(Error{{GroupLost()}});
    for (auto& [lease, cadence] : cadences_) cadence.Forget(id);
    return groups_.extract(found).mapped().TakeReplies();
  }
  if (std::optional<Round> round = group.StartRound([&] { return MayStep(group); })) {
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
    Group::Replies replies = group.TakeReplies();
    replies.emplace_back([this, round = *std::move(round), finish]() mutable {
      RunRound(store_, times_, std::move(round), finish);
    });
    return replies;
  }
  if (closed_) {
    group.Dismiss(Error{{ShuttingDown()}});
  } else if (ranks_wait) {
    watch_.RunBy(Timer::Clock::now() + kWatchPeriod);
  }
  return group.TakeReplies();
}

void Trainer::AdvanceOne(const std::string& id, Lock lock) {
  Group::Replies replies = Advance(id);
  lock.unlock();
  Send(std::move(replies));
}

void Trainer::AdvanceAll(Lock lock) {
  Group::Replies replies = StartEdits();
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
  return GroupState{&group->optimizer(), group->recorded_steps()};
}

}  // namespace lossd::server
