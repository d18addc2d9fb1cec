// The Trainer's part in checkpoints: it finds a moment to save, and puts back what was saved.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "server/training/trainer.h"

namespace lossd::server {

bool Trainer::IsBetweenSteps(const std::string& lease) const {
  const auto cadence = cadences_.find(lease);
  if (cadence == cadences_.end()) return false;
  Cadence::Groups holders;
  Cadence::Groups waiting;
  for (const auto& [id, group] : groups_) {
    if (group.HasGradientOf(lease)) holders.insert(id);
    if (group.WaitsToStep(lease)) waiting.insert(id);
  }
  return cadence->second.IsBetweenSteps(holders, waiting, Cadence::Clock::now());
}

bool Trainer::MayStep(const Group& group) const {
  if (gate_ == Gate::kUntilNoTurnIsOpen) return !Obstacles(Moment::kBetweenTurns).empty();
  if (gate_ != Gate::kOnlyToEndTurns) return gate_ == Gate::kOpen;
  return std::ranges::any_of(group.Clients(),
                             [&](const std::string& lease) { return IsBetweenSteps(lease); });
}

std::set<std::string> Trainer::Obstacles(Moment moment) const {
  std::set<std::string> obstacles;
  for (const auto& [id, group] : groups_) {
    if (group.in_step()) obstacles.insert(absl::StrCat(id, " ", group.steps()));
  }
  for (const int64_t edit : running_edits_) obstacles.insert(absl::StrCat(edit));
  for (const auto& [lease, cadence] : cadences_) {
    if (moment == Moment::kBetweenTurns && IsBetweenSteps(lease))
      obstacles.insert(absl::StrCat(lease, " ", cadence.last_step().time_since_epoch().count()));
  }
  return obstacles;
}

// A step may be stuck behind a long call, and must not stop the others through this wait. So the
// gate stays open until all that was in the way has moved on. But busy trainers might never leave a
// gap, so it is then shut for a short while, and for longer at each try.
Status Trainer::AwaitMoment(Moment moment, const Cancellation& cancellation, Lock& lock) {
  constexpr auto kPoll = std::chrono::milliseconds(20);
  const bool is_by_turns = moment == Moment::kBetweenTurns;
  const auto is_now = [&] { return Obstacles(moment).empty(); };
  const auto wait_at = [&](Gate gate, std::chrono::milliseconds longest) {
    gate_ = gate;
    if (stepped_.wait_for(lock, longest, is_now)) return true;
    gate_ = Gate::kOpen;
    AdvanceAll(std::move(lock));
    lock = Lock(mutex_);
    return false;
  };
  for (auto shut_for = 2 * kPoll; !is_now(); shut_for = std::min(2 * shut_for, 500 * kPoll)) {
    for (std::set<std::string> first = Obstacles(moment); !first.empty();) {
      LOSSD_RETURN_IF_ERROR(cancellation.Check());
      if (wait_at(is_by_turns ? Gate::kUntilNoTurnIsOpen : Gate::kOpen, kPoll)) return Ok{};
      const std::set<std::string> now = Obstacles(moment);
      std::erase_if(first, [&](const std::string& obstacle) { return !now.contains(obstacle); });
    }
    if (wait_at(is_by_turns ? Gate::kOnlyToEndTurns : Gate::kClosed, shut_for)) break;
  }
  return Ok{};
}

Group::Replies Trainer::StartEdits() {
  Group::Replies starts;
  if (gate_ == Gate::kClosed || gate_ == Gate::kOnlyToEndTurns) return starts;
  for (Undisturbed& granted : std::exchange(waiting_edits_, {})) {
    running_edits_.insert(++edits_);
    starts.emplace_back([this, edit = edits_, granted = std::move(granted)]() mutable {
      granted({nullptr, [this, edit](void*) {
                 const Lock lock(mutex_);
                 running_edits_.erase(edit);
                 stepped_.notify_one();
               }});
    });
  }
  return starts;
}

void Trainer::KeepOutCheckpoints(Undisturbed granted) {
  Lock lock(mutex_);
  waiting_edits_.push_back(std::move(granted));
  Group::Replies starts = StartEdits();
  lock.unlock();
  for (auto& start : starts) start();
}

// Only a step or an edit changes bytes in place. Any other change puts a new StoredTensor in the
// store.
Result<Still> Trainer::HoldStill(Moment moment, const Cancellation& cancellation) {
  Lock lock(mutex_);
  LOSSD_RETURN_IF_ERROR(AwaitMoment(moment, cancellation, lock));
  gate_ = Gate::kClosed;
  Still still = {.changes = store_.changes()};
  still.tensors = store_.Own();
  std::erase_if(still.tensors, [](const StoredPtr& s) { return !s->BelongsInCheckpoints(); });
  for (const StoredPtr& stored : still.tensors) {
    if (stored->info.group.empty()) continue;
    const Group& group = groups_.at(stored->info.group);
    still.groups[stored->info.group] = {&group.optimizer(), group.recorded_steps()};
  }
  still.hold = {nullptr, [this](void*) {
                  Lock reopening(mutex_);
                  gate_ = Gate::kOpen;
                  AdvanceAll(std::move(reopening));
                }};
  return still;
}

void Trainer::NoteTaken(const std::vector<StoredPtr>& residents) {
  constexpr size_t kRemembered = 4096;
  std::set<std::string> ids;
  for (const StoredPtr& stored : residents) ids.insert(stored->info.group);
  const Lock lock(mutex_);
  std::ranges::copy_if(ids, std::back_inserter(taken_),
                       [&](const std::string& id) { return groups_.contains(id); });
  while (taken_.size() > kRemembered) taken_.pop_front();
}

Status Trainer::CheckHasTrainingOf(const std::string& group) {
  const Lock lock(mutex_);
  const bool is_taken = std::ranges::find(taken_, group) != taken_.end();
  if (group.empty() || (store_.HasGiven(group) && !is_taken)) return Ok{};
  return Violation{
      .reason = reason::kStateLost,
      .arguments = {"name"},
      .message = absl::StrCat(
          is_taken ? "the job has been restored or deleted" : "the server has restarted",
          " since this client last trained, so it may lack those steps. Nothing was saved."),
      .fix = "resume first: restore a checkpoint, or join the group again."};
}

Status Trainer::Restore(std::vector<NewTensor> tensors,
                        const std::map<std::string, GroupState>& groups) {
  std::map<std::string, std::string> ids;
  Lock lock(mutex_);
  is_restoring_ = true;
  for (const auto& [key, state] : groups) {
    const std::string& id = ids[key] = store_.NewId();
    groups_.try_emplace(id, id, *state.optimizer, state.steps, &store_);
  }
  lock.unlock();  // The store tells of the tensors that these replace.
  // Each enters with its group's id, so that no call sees it frozen. Its group lists it below.
  for (NewTensor& tensor : tensors) {
    if (!tensor.group.empty()) tensor.group = ids.at(tensor.group);
  }
  const Result<std::vector<StoredPtr>> inserted = store_.Restore(std::move(tensors));
  lock.lock();
  for (const StoredPtr& stored : inserted.ok() ? *inserted : std::vector<StoredPtr>{}) {
    const Result<Group*> group = Find(stored->info.group);
    if (group.ok()) Enrol(stored->info, **group);
  }
  is_restoring_ = false;
  AdvanceAll(std::move(lock));
  return inserted.ok() ? Status(Ok{}) : inserted.error();
}

}  // namespace lossd::server
