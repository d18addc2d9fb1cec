#include "server/training/cadence.h"

#include <algorithm>

namespace lossd::server {

// A burst is expected to be as it was the last time, as when a task's head steps before its trunk.
bool Cadence::StartsTurn(const std::string& group) const {
  if (burst_ != nullptr) return burst_->contains(group);
  const auto last = last_bursts_.find(group);
  return last != last_bursts_.end() && last->second != nullptr &&
         std::ranges::any_of(*last->second, [&](const auto& id) { return stepped_.contains(id); });
}

void Cadence::Step(const std::string& group, Clock::time_point now) {
  if (StartsTurn(group)) {
    stepped_.clear();
    burst_.reset();
  }
  if (burst_ == nullptr) burst_ = std::make_shared<Groups>();
  if (stepped_.contains(group)) stepped_ = *burst_;
  burst_->insert(group);
  stepped_.insert(group);
  last_bursts_[group] = burst_;
  last_step_ = now;
}

void Cadence::Forget(const std::string& group) {
  last_bursts_.erase(group);
  stepped_.erase(group);
  if (burst_ != nullptr) burst_->erase(group);
}

bool Cadence::IsBetweenSteps(const Groups& holders, const Groups& waiting,
                             Clock::time_point now) const {
  const auto starts_turn = [&](const std::string& group) { return StartsTurn(group); };
  if (stepped_.empty() || std::ranges::any_of(waiting, starts_turn)) return false;
  const bool owes_step = burst_ != nullptr && !std::ranges::includes(*burst_, holders);
  const auto patience = holders.empty() ? std::chrono::seconds(30) : std::chrono::minutes(10);
  return (owes_step || stepped_.size() < last_bursts_.size()) && now - last_step_ < patience;
}

}  // namespace lossd::server
