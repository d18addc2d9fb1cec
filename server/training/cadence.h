#ifndef LOSSD_SERVER_TRAINING_CADENCE_H_
#define LOSSD_SERVER_TRAINING_CADENCE_H_

#include <chrono>
#include <map>
#include <memory>
#include <set>
#include <string>

namespace lossd::server {

// Tells, from the order of one trainer's requests, whether it is between the steps of two of its
// groups. A turn is one iteration of its loop, which ends once every group has stepped, or one is
// about to step again. A burst is the steps with no backward pass between them. Groups are ids.
class Cadence {
 public:
  using Clock = std::chrono::steady_clock;
  using Groups = std::set<std::string>;

  void Join(const std::string& group) { last_bursts_.try_emplace(group); }
  void Backward() { burst_.reset(); }
  void Step(const std::string& group, Clock::time_point now);
  void Forget(const std::string& group);

  // `holders` are its groups that have a gradient, and `waiting` those that it has asked to step. A
  // trainer that has long stood still is taken to have finished, or its work would never be saved.
  bool IsBetweenSteps(const Groups& holders, const Groups& waiting, Clock::time_point now) const;

  Clock::time_point last_step() const { return last_step_; }

 private:
  bool StartsTurn(const std::string& group) const;

  std::map<std::string, std::shared_ptr<const Groups>> last_bursts_;  // Of every group, or null.
  Groups stepped_;                                                    // In this turn.
  std::shared_ptr<Groups> burst_;                                     // Null after a backward pass.
  Clock::time_point last_step_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TRAINING_CADENCE_H_
