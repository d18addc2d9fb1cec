#include "server/engine/accumulation.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/engine/tensor_checks.h"
#include "server/store/memory_errors.h"

namespace lossd::server {
namespace {

using Role = Program::ResultSpec::Role;

BufferPtr TakeResult(CheckedCall& call, Role role, const std::string& name) {
  for (size_t i = 0; i < call.results.size(); ++i) {
    const Program::ResultSpec& spec = call.result_specs[i];
    if (spec.role == role && spec.name == name) return std::move(call.results[i]);
  }
  return nullptr;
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

void AddEntries(const CheckedCall& call, Gradients& gradients) {
  for (const std::string& name : call.bound.accumulated)
    gradients.try_emplace(FindNamed(call.arguments, name)->resident->info.incarnation);
}

Status Accumulate(CheckedCall& call, Gradients& gradients, Stream& stream) {
  call.workspace.reset();  // A sum may need the room.
  for (const std::string& name : call.bound.accumulated) {
    const Resident& parameter = FindNamed(call.arguments, name)->resident->info;
    LOSSD_ASSIGN_OR_RETURN(
        Gradient latest,
        MakeGradient(TakeResult(call, Role::kAccumulated, name),
                     TakeResult(call, Role::kAccumulatedRows, name), parameter.shape));
    Terms& terms = gradients.at(parameter.incarnation);
    const Status added = AddTerm(terms, std::move(latest), parameter.shape, stream);
    if (!added.ok()) return ForGradient(added.error(), call, name);
  }
  return Ok{};
}

Error ForGradient(Error error, const CheckedCall& call, const std::string& argument) {
  const Resident& parameter = FindNamed(call.arguments, argument)->resident->info;
  return ForPart(Blaming(std::move(error), argument), MemoryPart::kGradient,
                 DescribeResident(parameter.name, parameter.origin));
}

}  // namespace lossd::server
