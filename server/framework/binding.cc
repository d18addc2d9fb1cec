#include "server/framework/binding.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/text.h"
#include "server/framework/forms.h"

namespace lossd::server {
namespace {

bool Contains(const std::vector<std::string>& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

std::vector<std::string> ArgumentNames(const Op& op) {
  std::vector<std::string> names;
  for (const Form& form : op.forms) {
    for (const ArgumentSpec& spec : form) {
      if (!Contains(names, spec.name)) names.push_back(spec.name);
    }
  }
  return names;
}

Violation UnknownArgument(const Op& op, const std::vector<std::string>& known,
                          const std::string& name, const std::string& message) {
  return {.reason = reason::kUnknownArgument,
          .arguments = {Clip(name)},
          .message = message,
          .expected = JoinWords(known, "or"),
          .actual = Clip(name),
          .fix = FindNamed(op.options, name) != nullptr
                     ? "pass " + Quote(name) + " among the options."
                     : SuggestName(name, known)};
}

void CheckNames(const Op& op, const std::vector<std::string>& known,
                const std::vector<Operand>& operands, Violations& violations) {
  for (const Operand& operand : operands) {
    if (!Contains(known, operand.name)) {
      violations.push_back(UnknownArgument(op, known, operand.name,
                                           "there is no argument " + Quote(operand.name) + "."));
    } else if (FindNamed(operands, operand.name) != &operand) {
      violations.push_back({.reason = reason::kUnknownArgument,
                            .arguments = {operand.name},
                            .message = Quote(operand.name) + " is given twice.",
                            .fix = "pass it once."});
    }
  }
}

void CheckWrt(const BoundCall& call, const std::vector<std::string>& known,
              Violations& violations) {
  for (const std::string& name : call.wrt) {
    const std::string asks = "'wrt' asks for the gradient of " + Quote(name);
    if (!Contains(known, name)) {
      violations.push_back(
          UnknownArgument(*call.op, known, name, asks + ", which is not an argument."));
    } else if (!call.Has(name)) {
      violations.push_back({.reason = reason::kMissingArgument,
                            .arguments = {name},
                            .message = asks + ", which was not passed.",
                            .fix = "pass " + Quote(name) + ", or take it out of 'wrt'."});
    } else if (!FindNamed(*call.form, name)->differentiable) {
      violations.push_back(
          {.reason = reason::kInvalidOption,
           .arguments = {name, "wrt"},
           .message = asks + ", which lossd does not compute.",
           .fix = "take " + Quote(name) + " out of 'wrt'; in PyTorch, detach it."});
    }
  }
}

}  // namespace

bool BoundCall::WantsGradient(std::string_view name) const { return Contains(wrt, name); }

bool BoundCall::Accumulates(std::string_view name) const { return Contains(accumulated, name); }

std::vector<RowRange> BoundCall::Cut(std::string_view name) const {
  const Operand& own = (*this)[name];
  if (!own.shards.empty()) return own.shards;
  const int64_t rows = RowsOf(own.shape).count;
  for (const Operand& operand : operands) {
    std::vector<RowRange> cut = operand.shards;
    for (RowRange& range : cut) {
      const int64_t first = std::min(range.first, rows);
      range = {first, std::min(range.end(), rows) - first};
    }
    if (!cut.empty()) return cut;
  }
  return {{0, rows}};
}

std::string NumberedPrefix(const Op& op) {
  for (const ArgumentSpec& spec : op.forms.front()) {
    if (spec.name.ends_with(kNumber)) return absl::StrReplaceAll(spec.name, {{kNumber, ""}});
  }
  return "";
}

Op SpellOut(Op op, int64_t count) {
  for (Form& form : op.forms) {
    for (const ArgumentSpec& spec : std::exchange(form, {})) {
      for (int64_t i = 0; i < (spec.name.ends_with(kNumber) ? count : 1); ++i) {
        ArgumentSpec& added = form.emplace_back(spec);
        for (std::string* text : {&added.name, &added.dimensions})
          absl::StrReplaceAll({{kNumber, absl::StrCat(i)}}, text);
      }
    }
  }
  return op;
}

Result<BoundCall> Bind(const Op& op, const std::vector<Operand>& operands, const Options& options,
                       const std::vector<std::string>& wrt) {
  if (const std::string prefix = NumberedPrefix(op); !prefix.empty()) {
    const int64_t count = std::ranges::count_if(
        operands, [&](const Operand& operand) { return operand.name.starts_with(prefix); });
    auto spelled_out = std::make_shared<const Op>(SpellOut(op, std::max<int64_t>(count, 1)));
    Result<BoundCall> call = Bind(*spelled_out, operands, options, wrt);
    if (call.ok()) call->spelled_out = std::move(spelled_out);
    return call;
  }
  Violations violations;
  const std::vector<std::string> known = ArgumentNames(op);
  CheckNames(op, known, operands, violations);
  const FormMatch match = MatchForm(op, operands);
  violations.insert(violations.end(), match.violations.begin(), match.violations.end());
  const bool operands_fit = violations.empty();

  BoundCall call = {.op = &op,
                    .form = match.form,
                    .options = BoundOptions::Bind(op.options, options, violations)};
  for (Violation& violation : violations) {
    const std::string& name = violation.arguments.front();
    if (violation.reason == reason::kInvalidOption && Contains(known, name)) {
      violation.fix = "pass " + Quote(name) + " among the arguments.";
    }
  }
  for (const ArgumentSpec& spec : *match.form) {
    if (const Operand* operand = FindNamed(operands, spec.name)) call.operands.push_back(*operand);
  }
  for (const std::string& name : wrt) {
    if (!call.WantsGradient(name)) call.wrt.push_back(name);
  }
  // A bad option has its default here, which could conflict with what the caller did not mean.
  const auto is_bad_option = [&](const Violation& violation) {
    return FindNamed(op.options, violation.arguments.front()) != nullptr;
  };
  const bool options_fit = std::none_of(violations.begin(), violations.end(), is_bad_option);
  if (operands_fit && options_fit && op.check != nullptr) op.check(call, violations);
  if (operands_fit) CheckWrt(call, known, violations);
  if (!violations.empty()) return Error{std::move(violations)};
  return call;
}

}  // namespace lossd::server
