#include "server/training/group.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::server {
namespace {

Violation Stale(const std::string& message, const std::string& fix) {
  return {.reason = reason::kStaleVersion, .arguments = {"ticket"}, .message = message, .fix = fix};
}

Violation Rejoined(int rank) {
  return Stale(absl::StrCat("another trainer has joined the group as rank ", rank, "."),
               "give each trainer its own rank. To split a group over two optimizers, first call "
               "leave_group() on the parameters of one.");
}

Violation Regrouped(size_t ranks) {
  return {.reason = reason::kRanksDisagree,
          .arguments = {"ranks"},
          .message = absl::StrCat("another trainer has joined, and says that there are ", ranks,
                                  ranks == 1 ? " rank." : " ranks."),
          .actual = absl::StrCat(ranks),
          .fix = "give every trainer the same number of ranks."};
}

Violation OutOfTurn(const Ticket& ticket) {
  return Stale(
      absl::StrCat("request ", ticket.sequence, " of rank ", ticket.rank, " is out of turn."),
      "send one request at a time, each with a higher sequence number.");
}

Violation WrongStep(int64_t ticket, int64_t group) {
  return Stale(
      absl::StrCat("the request is for step ", ticket, ", but the group is at ", group, "."),
      "join again, and go on from the group's step.");
}

Violation GradientDropped() {
  return {.reason = reason::kStateLost,
          .arguments = {"ticket"},
          .message =
              "this rank's gradient was freed, since its client was cut off for longer than the "
              "server's --lease_grace. No weight has changed.",
          .fix = "call zero_grad(), and run this step's backward passes again."};
}

void MarkResident(const Gradients& gradients) {
  for (const BufferPtr& buffer : BuffersOf(gradients)) buffer->reservation.MarkResident();
}

}  // namespace

void Group::Admit(StoredTensor& tensor) {
  tensor.info.group = id_;
  parameters_[tensor.info.incarnation] = tensor.info.name;
}

void Group::Release(StoredTensor& tensor) {
  tensor.info.group.clear();
  tensor.optimizer = {};
  Forget(tensor.info);
}

void Group::TakeFrom(Group& other, StoredTensor& tensor) {
  const std::string& incarnation = tensor.info.incarnation;
  for (size_t i = 0; i < ranks_.size() && other.ranks() == ranks(); ++i) {
    Rank& from = other.ranks_[i];
    if (ranks_[i].lease.empty()) ranks_[i].lease = from.lease;
    if (ranks_[i].lease != from.lease) continue;
    ranks_[i].gradients.insert(from.gradients.extract(incarnation));
    ranks_[i].dropped.insert(from.dropped.extract(incarnation));
  }
  if (&other.optimizer_ != &optimizer_) tensor.optimizer = {};
  other.Forget(tensor.info);
  Admit(tensor);
}

void Group::Forget(const Resident& resident) {
  parameters_.erase(resident.incarnation);
  for (Rank& rank : ranks_) {
    rank.gradients.erase(resident.incarnation);
    rank.dropped.erase(resident.incarnation);
  }
  sums_.reset();
}

Result<int64_t> Group::Join(const Seat& seat, const Bookkeeping& bookkeeping) {
  if (seat.ranks != ranks()) {
    // The first rank is counted with the parameters, so a restored group can always be joined.
    LOSSD_ASSIGN_OR_RETURN(
        records_, seat.ranks == 1 ? Reservation()
                                  : bookkeeping.Reserve(seat.ranks * Bookkeeping::kRankBytes));
    for (Rank& each : ranks_) Answer(each, Regrouped(seat.ranks));
    ranks_ = std::vector<Rank>(seat.ranks);
  }
  Rank& rank = ranks_[seat.rank];
  Answer(rank, Rejoined(seat.rank));
  Rank joined = {.epoch = ++epochs_, .lease = seat.lease, .rest = seat.rest};
  if (seat.keep_gradients && (rank.lease.empty() || rank.lease == seat.lease)) {
    joined.gradients = std::move(rank.gradients);
    joined.dropped = std::move(rank.dropped);
  }
  rank = std::move(joined);
  sums_.reset();
  return epochs_;
}

std::set<std::string> Group::Clients() const {
  std::set<std::string> leases;
  for (const Rank& rank : ranks_) {
    if (!rank.lease.empty()) leases.insert(rank.lease);
  }
  return leases;
}

bool Group::HasGradientOf(const std::string& lease) const {
  return std::ranges::any_of(
      ranks_, [&](const Rank& rank) { return rank.lease == lease && !rank.gradients.empty(); });
}

bool Group::WaitsToStep(const std::string& lease) const {
  return std::ranges::any_of(ranks_, [&](const Rank& rank) {
    return rank.lease == lease && rank.arrival && rank.arrival->step && !rank.arrival->in_round;
  });
}

void Group::DropGradientsOf(const std::string& lease) {
  for (Rank& rank : ranks_) {
    if (rank.lease == lease) rank.promises.clear();
    if (rank.lease != lease || rank.gradients.empty()) continue;
    for (const auto& [incarnation, gradient] : rank.gradients) rank.dropped.insert(incarnation);
    rank.gradients.clear();
    sums_.reset();
    if (rank.arrival && !rank.arrival->in_round) Answer(rank, GradientDropped());
  }
}

void Group::RemoveClient(const std::string& lease) {
  DropGradientsOf(lease);
  for (Rank& rank : ranks_) {
    if (rank.lease != lease) continue;
    rank.lease.clear();
    rank.rest = Rest::kNone;
  }
}

void Group::AddHoldings(std::vector<Holding>& holdings) const {
  std::set<BufferPtr> seen;
  const auto add = [&](const Gradients& gradients, const std::string& lease) {
    for (const BufferPtr& buffer : BuffersOf(gradients)) {
      if (seen.insert(buffer).second) holdings.push_back({buffer, lease, gradients_changed_});
    }
  };
  for (const Rank& rank : ranks_) add(rank.gradients, rank.lease);
  if (sums_) add(*sums_, "");
}

Result<bool> Group::IsNew(const Ticket& ticket, bool is_step) const {
  if (ticket.rank < 0 || ticket.rank >= std::ssize(ranks_) || ranks_[ticket.rank].epoch == 0)
    return Regrouped(ranks_.size());
  const Rank& rank = ranks_[ticket.rank];
  if (ticket.epoch != rank.epoch) return Rejoined(ticket.rank);
  if (ticket.sequence < 0 || ticket.sequence < rank.sequence) return OutOfTurn(ticket);
  if (ticket.sequence == rank.sequence) return false;
  if (is_step && rank.stepped_last && ticket.step == steps_ - 1) return false;
  if (ticket.step != steps_) return WrongStep(ticket.step, steps_);
  return true;
}

Result<Gradients> Group::GradientsOf(const Ticket& ticket,
                                     const std::vector<std::string>& incarnations) {
  LOSSD_ASSIGN_OR_RETURN(const bool is_new, IsNew(ticket));
  Rank& rank = ranks_[ticket.rank];
  if (!rank.dropped.empty()) return GradientDropped();
  rank.begun = std::max(rank.begun, ticket.sequence);
  Gradients gradients;
  for (const std::string& incarnation : incarnations) {
    const auto found = rank.gradients.find(incarnation);
    if (is_new && found != rank.gradients.end()) gradients.insert(*found);
  }
  return gradients;
}

Status Group::SetGradients(const Ticket& ticket, Gradients gradients) {
  LOSSD_RETURN_IF_ERROR(IsNew(ticket));
  Rank& rank = ranks_[ticket.rank];
  if (!rank.dropped.empty()) return GradientDropped();
  LOSSD_ASSIGN_OR_RETURN(const bool is_new, Count(ticket));
  std::erase_if(gradients,
                [&](const auto& entry) { return !is_new || !parameters_.contains(entry.first); });
  MarkResident(gradients);
  for (auto& [incarnation, terms] : gradients) rank.gradients[incarnation] = std::move(terms);
  if (!gradients.empty()) rank.promises.clear();
  return Ok{};
}

Status Group::ZeroGrad(const Ticket& ticket, const std::set<std::string>& names) {
  LOSSD_ASSIGN_OR_RETURN(const bool is_new, Count(ticket));
  for (const auto& [incarnation, name] : parameters_) {
    if (!is_new || (!names.empty() && !names.contains(name))) continue;
    ranks_[ticket.rank].gradients.erase(incarnation);
    ranks_[ticket.rank].dropped.erase(incarnation);
  }
  return Ok{};
}

Result<bool> Group::Count(const Ticket& ticket) {
  LOSSD_ASSIGN_OR_RETURN(const bool is_new, IsNew(ticket));
  Rank& rank = ranks_[ticket.rank];
  if (rank.arrival || (!is_new && rank.last_outcome) || ticket.sequence < rank.begun)
    return OutOfTurn(ticket);
  if (!is_new) return false;
  gradients_changed_ = Clock::now();
  rank.sequence = ticket.sequence;
  rank.last_outcome.reset();
  rank.stepped_last = false;
  sums_.reset();
  return true;
}

void Group::Arrive(const Ticket& ticket, std::optional<Settings> step, Clock::duration timeout,
                   Waiter waiter) {
  const Result<bool> is_new = IsNew(ticket, step.has_value());
  if (!is_new.ok()) return Reply(std::move(waiter), is_new.error());
  Rank& rank = ranks_[ticket.rank];
  if (!*is_new && rank.last_outcome && rank.stepped_last == step.has_value())
    return Reply(std::move(waiter), *rank.last_outcome);
  if (!*is_new || (rank.arrival && rank.arrival->step.has_value() != step.has_value()))
    return Reply(std::move(waiter), OutOfTurn(ticket));
  if (!rank.dropped.empty()) return Reply(std::move(waiter), GradientDropped());
  if (!rank.arrival) rank.arrival = {std::move(step), timeout, Clock::now()};
  rank.arrival->sequence = std::max(rank.arrival->sequence, ticket.sequence);
  rank.arrival->waiters.push_back(std::move(waiter));
}

// A parameter that came after one rank did has only the others' settings.
Result<Settings> Group::AgreedSettings() const {
  Settings agreed;
  std::map<std::string, size_t> proposers;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    const std::optional<Arrival>& arrival = ranks_[rank].arrival;
    if (!arrival) continue;
    for (const auto& [parameter, own] : *arrival->step) {
      const auto [entry, is_first] = agreed.try_emplace(parameter, own);
      const size_t proposer = proposers.try_emplace(parameter, rank).first->second;
      if (is_first) continue;
      Setting& setting = entry->second;
      setting.dense |= own.dense;
      setting.zeros_if_none |= own.zeros_if_none;
      setting.with_norm |= own.with_norm;
      const auto [ours, other] =
          std::ranges::mismatch(setting.options.values(), own.options.values());
      if (other == own.options.values().end()) continue;
      const std::string expected = FormatValue(ours->second);
      const std::string actual = FormatValue(other->second);
      return Violation{
          .reason = reason::kRanksDisagree,
          .arguments = {other->first},
          .message = absl::StrCat(Quote(other->first), " of ", Quote(parameter), " is ", expected,
                                  " on rank ", proposer, ", but ", actual, " on rank ", rank, "."),
          .expected = expected,
          .actual = actual,
          .fix = "give every rank the same hyperparameters, schedule, clipping and loss scale."};
    }
  }
  return agreed;
}

std::optional<Round> Group::StartRound(absl::FunctionRef<bool()> may_step) {
  const auto has_arrived = [](const Rank& rank) { return rank.arrival.has_value(); };
  if (in_round_ || std::ranges::none_of(ranks_, has_arrived) ||
      !std::ranges::all_of(ranks_, &Rank::IsReady))
    return std::nullopt;
  const auto is_counted = [](const Rank& rank) {
    return rank.arrival || rank.rest == Rest::kAsZeros;
  };
  Round round = {id_, &optimizer_, static_cast<int>(std::ranges::count_if(ranks_, is_counted))};
  if (std::ranges::all_of(ranks_,
                          [](const Rank& rank) { return !rank.arrival || rank.arrival->step; })) {
    if (!may_step()) return std::nullopt;
    Result<Settings> agreed = AgreedSettings();
    if (!agreed.ok()) {
      Dismiss(agreed.error());
      return std::nullopt;
    }
    round.step = *std::move(agreed);
  }
  for (const auto& [incarnation, name] : parameters_) {
    if (round.step && !round.step->contains(name)) continue;
    std::vector<Terms> parts;
    const auto take_from = [&, &key = incarnation](const Gradients& gradients) {
      if (const auto found = gradients.find(key); found != gradients.end())
        parts.push_back(found->second);
    };
    if (sums_) take_from(*sums_);
    if (parts.empty()) {
      for (const Rank& rank : ranks_) take_from(rank.gradients);
    }
    round.parameters.push_back({{name, incarnation}, std::move(parts)});
  }
  // A rank that is at its step lets the others pass their barriers, and waits on.
  for (Rank& rank : ranks_) {
    if (!rank.arrival) continue;
    rank.arrival->in_round = round.step || !rank.arrival->step;
    for (const Waiter& waiter : rank.arrival->waiters) round.waiters.push_back(waiter.cancellation);
  }
  in_round_ = true;
  in_step_ = round.step.has_value();
  sums_.emplace();
  return round;
}

void Group::UseUpGradients(Rank& rank, const Round& round) const {
  Gradients used;
  for (const Round::Parameter& parameter : round.parameters) {
    used.insert(rank.gradients.extract(parameter.ref.incarnation));
    rank.dropped.erase(parameter.ref.incarnation);
  }
  if (rank.lease.empty()) return;  // Nothing would tell when its client has gone.
  std::map<Device*, int64_t> bytes;
  for (const BufferPtr& buffer : BuffersOf(used)) bytes[buffer->device] += buffer->size();
  for (const auto& [device, size] : bytes)
    rank.promises.push_back(device->memory().Promise(size, job_));
}

void Group::FinishRound(const Round& round, Result<Outcome> outcome) {
  in_round_ = in_step_ = false;
  const bool stepped = outcome.ok() && round.step;
  if (stepped) ++steps_;
  if (outcome.ok()) outcome->steps = steps_;
  if (stepped || !outcome.ok()) sums_.reset();
  for (const Round::Parameter& parameter : round.parameters) {
    if (sums_ && !parameter.parts.empty()) (*sums_)[parameter.ref.incarnation] = parameter.parts[0];
  }
  if (sums_) MarkResident(*sums_);
  for (Rank& rank : ranks_) {
    if (stepped) UseUpGradients(rank, round);
    if (!rank.arrival || !rank.arrival->in_round) continue;
    if (outcome.ok()) {
      rank.last_outcome = *outcome;
      rank.sequence = rank.arrival->sequence;
      rank.stepped_last = stepped;
    }
    Answer(rank, outcome);
  }
  if (stepped) Dismiss(Error{{WrongStep(steps_ - 1, steps_)}});
}

Violation Group::Missing(Clock::duration timeout) const {
  std::vector<std::string> missing;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (ranks_[rank].IsReady()) continue;
    missing.push_back(absl::StrCat(rank, ranks_[rank].epoch == 0 ? " (which never joined)" : ""));
  }
  return {.reason = reason::kRankMissing,
          .arguments = {"rank"},
          .message = absl::StrCat(missing.size() == 1 ? "rank " : "ranks ", JoinWords(missing),
                                  " of ", ranks_.size(), " did not reach step ", steps_, " within ",
                                  absl::FormatDuration(absl::FromChrono(timeout)), "."),
          .actual = JoinWords(missing),
          .fix = "restart what has died, or raise the timeout. No weight has changed."};
}

bool Group::Expire() {
  if (in_round_) return true;
  for (Rank& rank : ranks_) {
    const auto has_left = [](const Waiter& waiter) { return waiter.cancellation.IsCancelled(); };
    if (rank.arrival && std::ranges::all_of(rank.arrival->waiters, has_left))
      Answer(rank, rank.arrival->waiters[0].cancellation.Check().error());
  }
  const auto has_arrived = [](const Rank& rank) { return rank.arrival.has_value(); };
  const bool are_ready = std::ranges::all_of(ranks_, &Rank::IsReady);
  for (const Rank& rank : ranks_) {
    if (!are_ready && rank.arrival && Clock::now() - rank.arrival->since >= rank.arrival->timeout)
      Dismiss(Error{{Missing(rank.arrival->timeout)}});
  }
  return std::ranges::any_of(ranks_, has_arrived);
}

void Group::Dismiss(const Error& error) {
  for (Rank& rank : ranks_) {
    if (rank.arrival && !rank.arrival->in_round) Answer(rank, error);
  }
}

void Group::Reply(Waiter waiter, Result<Outcome> outcome) {
  replies_.emplace_back([answer = std::move(waiter.answer),
                         outcome = std::move(outcome)]() mutable { answer(std::move(outcome)); });
}

void Group::Answer(Rank& rank, const Result<Outcome>& outcome) {
  if (!rank.arrival) return;
  for (Waiter& waiter : rank.arrival->waiters) Reply(std::move(waiter), outcome);
  rank.arrival.reset();
}

}  // namespace lossd::server
