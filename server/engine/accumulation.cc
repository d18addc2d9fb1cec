#include "server/engine/accumulation.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/engine/tensor_checks.h"
#include "server/store/memory_errors.h"
#include "server/training/parking.h"

namespace lossd::server {
namespace {

int64_t RowsIn(const CallPlan::GradientShare& share, const Execution& execution) {
  return execution.Word(share.end) - execution.Word(share.first);
}

// The one gradient of a call of several tables.
struct JointGradient {
  JointGradient(const AdmittedCall& call, const Execution& execution) {
    for (const auto& [name, share] : call.plan.gradient_shares)
      kept_rows += RowsIn(share, execution);
    for (size_t i = 0; i < call.results.size() && !call.plan.gradient_shares.empty(); ++i) {
      const ResultSpec& spec = call.plan.results[i];
      if (spec.role == ResultSpec::Role::kAccumulated) {
        whole.values = call.results[i];
        whole.unsummed = spec.terms;
      } else if (spec.role == ResultSpec::Role::kAccumulatedRows) {
        whole.rows = call.results[i];
        whole.count = execution.Word(spec.count_slot);
      }
    }
  }

  Gradient PartOf(const CallPlan::GradientShare& share, const Execution& execution) const {
    Gradient part = whole;
    part.count = RowsIn(share, execution);
    part.first = execution.Word(share.first);
    part.share =
        static_cast<double>(part.count) / static_cast<double>(std::max<int64_t>(kept_rows, 1));
    return part;
  }

  // It also has the terms of tables that are frozen or unused, and the rest's sums are far smaller.
  bool IsMostlyWaste(int64_t width) const {
    return kept_rows < whole.count &&
           4 * kept_rows * width * int64_t{sizeof(float)} < whole.values->size();
  }

  Gradient whole;
  int64_t kept_rows = 0;
};

// What the call wrote on one site.
Gradient TakeGradient(AdmittedCall& call, const Execution& execution, const std::string& name,
                      int site, int64_t rows) {
  Gradient gradient = {.count = rows};
  for (size_t i = 0; i < call.results.size(); ++i) {
    const ResultSpec& spec = call.plan.results[i];
    if (spec.name != name || spec.site != site) continue;
    if (spec.role == ResultSpec::Role::kAccumulated) {
      gradient.values = std::move(call.results[i]);
      gradient.unsummed = spec.terms;
    }
    if (spec.role != ResultSpec::Role::kAccumulatedRows) continue;
    gradient.rows = std::move(call.results[i]);
    gradient.count = execution.Word(spec.count_slot);
  }
  return gradient;
}

}  // namespace

void CheckAccumulated(const Call& call, const std::optional<Ticket>& ticket,
                      const CheckedCall& checked, Violations& violations) {
  if (!call.accumulate.empty() && !ticket) {
    violations.push_back({.reason = reason::kMissingArgument,
                          .arguments = {"ticket", "accumulate"},
                          .message = "'accumulate' is set, but the request has no ticket.",
                          .fix = "join a group, and send the call through it."});
    return;
  }
  if (ticket && call.keep) {
    violations.push_back(BadOption("keep", "set",
                                   "unset in a request with a ticket, which may be retried",
                                   "keep the output in a request of its own."));
  }
  for (const std::string& name : call.accumulate) {
    const auto refuse = [&](const char* problem, const char* fix) {
      violations.push_back(
          {.reason = reason::kInvalidOption,
           .arguments = {Clip(name), "accumulate"},
           .message = absl::StrCat("'accumulate' has ", Quote(name), ", ", problem),
           .fix = fix});
    };
    const CheckedArgument* argument = FindNamed(checked.arguments, name);
    if (std::ranges::find(call.wrt, name) != call.wrt.end()) {
      refuse("and so has 'wrt'.", "list it in only one.");
    } else if (argument != nullptr && argument->tensor) {
      refuse("which is no resident.", "list it in 'wrt', to get its gradient back.");
    } else if (argument != nullptr && argument->resident != nullptr &&
               argument->resident->info.group != ticket->group) {
      refuse("which this group does not train.", "join the group with it first.");
    }
  }
}

void Accumulation::AddTask(Phase& phase, Device& device, const CheckedCall& call,
                           const std::string& argument, absl::AnyInvocable<Status(Stream&)> work) {
  Outcome& outcome = outcomes_.emplace_back(&call);
  phase.Add(device,
            [this, &outcome, argument, work = std::move(work)](const DeviceTurn& turn) mutable {
              const ActingFor acting(claimant_);
              const Status status = turn.ok() ? work(*turn) : turn.error();
              if (!status.ok())
                outcome.status = ForGradient(status.error(), *outcome.call, argument);
              return TaskState::kDone;
            });
}

// The parameter may have been cut in another way since its earlier terms.
void Accumulation::Recut(const CheckedCall& call, const CheckedArgument& argument, Terms& terms,
                         Phase& phase) {
  const Layout layout = argument.resident->values.layout();
  const Rows rows = RowsOf(argument.shape);
  const std::vector<RowRange> ranges = layout.Ranges(rows.count);
  if (std::ranges::equal(terms, ranges, {}, &ShardTerms::rows)) return;
  const Terms earlier = std::exchange(terms, Terms(ranges.size()));
  for (size_t i = 0; i < ranges.size(); ++i) {
    terms[i].rows = ranges[i];
    if (earlier.empty()) continue;
    AddTask(phase, *layout.devices[i], call, argument.name,
            [=, &shard = terms[i]](Stream& stream) -> Status {
              LOSSD_ASSIGN_OR_RETURN(shard.terms, TermsOfRows(earlier, shard.rows, rows.width,
                                                              *layout.devices[i], stream));
              return Ok{};
            });
  }
}

Status Accumulation::Add(AdmittedCall& call, const Execution& execution, Phase& phase) {
  call.workspaces.clear();  // A sum may need the room.
  const JointGradient joint(call, execution);
  const bool is_joint = joint.whole.values != nullptr;
  for (const std::string& name : call.bound.accumulated) {
    const CheckedArgument& argument = *FindNamed(call.arguments, name);
    const std::string& incarnation = argument.resident->info.incarnation;
    const Layout layout = argument.resident->values.layout();
    // Two devices must not add to the same terms.
    if (layouts_.emplace(incarnation, layout).first->second != layout) return MovedMeanwhile(name);
    Terms& terms = gradients_[incarnation];
    Recut(call, argument, terms, phase);
    for (int shard = 0; shard < std::ssize(terms); ++shard) {
      const int site = argument.IsCut() ? shard : call.bound.home;
      const Rows rows = {terms[shard].rows.count, RowsOf(argument.shape).width};
      Gradient latest = is_joint ? joint.PartOf(call.plan.gradient_shares.at(name), execution)
                                 : TakeGradient(call, execution, name, site, rows.count);
      // Many ids of few rows take less room once they are summed.
      const bool sums_now =
          is_joint ? joint.IsMostlyWaste(rows.width)
                   : latest.unsummed && ByteCount(DType::kFloat32, {{latest.count, rows.width}}) <
                                            latest.values->size();
      auto add = [this, &own = terms[shard].terms, rows, parameter = argument.resident, sums_now,
                  latest = std::move(latest)](Stream& stream) mutable -> Status {
        if (sums_now)
          LOSSD_RETURN_IF_ERROR(SumTerms(latest, rows.width, *latest.values->device, stream));
        LOSSD_RETURN_IF_ERROR(AddTerm(own, std::move(latest), rows, stream));
        if (has_several_ranks_ && own[0].rows == nullptr) ParkIfCrowded(own[0], *parameter);
        return Ok{};
      };
      AddTask(phase, *call.sites[site], call, name, std::move(add));
    }
  }
  return Ok{};
}

Result<Gradients> Accumulation::Take() && {
  Gradients gradients = std::move(gradients_);
  for (const Outcome& outcome : outcomes_) {
    if (outcome.status.ok()) continue;
    Error error;
    outcome.call->Report(outcome.status.error().violations, error);
    return error;
  }
  return gradients;
}

Violation MovedMeanwhile(const std::string& argument) {
  return {.reason = reason::kStaleVersion,
          .arguments = {argument},
          .message = Quote(argument) + " was moved or cast, while the request was on its way.",
          .fix = "send the request again."};
}

Error ForGradient(Error error, const CheckedCall& call, const std::string& argument) {
  const Resident& parameter = FindNamed(call.arguments, argument)->resident->info;
  return ForPart(Blaming(std::move(error), argument), MemoryPart::kGradient,
                 DescribeResident(parameter.name, parameter.origin));
}

}  // namespace lossd::server
