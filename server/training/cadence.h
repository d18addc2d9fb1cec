#ifndef LOSSD_SERVER_TRAINING_CADENCE_H_
#define LOSSD_SERVER_TRAINING_CADENCE_H_

#include <chrono>
#include <set>
#include <string>

namespace lossd::server {

// Tells, from the order of one trainer's requests, whether it is between the steps of two of its
// groups. A turn is one iteration of its loop. Groups are given by id.
class Cadence {
 public:
  using Clock = std::chrono::steady_clock;
  using Groups = std::set<std::string>;

  void Join(const std::string& group) { joined_.insert(group); }
  void Backward(const std::string& group);
  void Step(const std::string& group, Clock::time_point now);
  void Forget(const std::string& group);

  // `holders` are its groups that have a gradient. A trainer that has long stood still is taken to
  // have finished, since else its work would never be saved.
  bool IsBetweenSteps(const Groups& holders, Clock::time_point now) const;

  Clock::time_point last_step() const { return last_step_; }

 private:
  bool IsTurnComplete() const;
  void StartTurn();

  Groups usual_;    // Those that stepped in the last turn, or joined before this one.
  Groups joined_;   // In this turn.
  Groups stepped_;  // In this turn.
  Groups burst_;    // Those that have stepped since the last backward pass.
  Clock::time_point last_step_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_CADENCE_H_
