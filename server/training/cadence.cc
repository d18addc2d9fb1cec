#include "server/training/cadence.h"

#include <algorithm>
#include <utility>

namespace lossd::server {

void Cadence::Backward(const std::string& group) {
  burst_.clear();
  // In the middle of a turn, it is a generator's pass through a discriminator that has stepped.
  if (stepped_.contains(group) && IsTurnComplete()) StartTurn();
}

void Cadence::Step(const std::string& group, Clock::time_point now) {
  if (stepped_.contains(group)) StartTurn();
  if (stepped_.empty()) usual_.merge(std::exchange(joined_, {}));
  burst_.insert(group);
  stepped_.insert(burst_.begin(), burst_.end());
  last_step_ = now;
}

void Cadence::Forget(const std::string& group) {
  for (Groups* groups : {&usual_, &joined_, &stepped_, &burst_}) groups->erase(group);
}

bool Cadence::IsBetweenSteps(const Groups& holders, Clock::time_point now) const {
  const bool owes_step = !burst_.empty() && !std::ranges::includes(burst_, holders);
  const bool is_mid_turn = !stepped_.empty() && !IsTurnComplete();
  const auto patience = holders.empty() ? std::chrono::seconds(30) : std::chrono::minutes(10);
  return (owes_step || is_mid_turn) && now - last_step_ < patience;
}

bool Cadence::IsTurnComplete() const { return std::ranges::includes(stepped_, usual_); }

void Cadence::StartTurn() { usual_ = std::exchange(stepped_, {}); }

}  // namespace lossd::server
