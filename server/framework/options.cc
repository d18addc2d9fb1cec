#include "server/framework/options.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace lossd::server {
namespace {

using Type = OptionSpec::Type;

// The value in the option's own type, if it is acceptable.
std::optional<Value> Convert(const OptionSpec& spec, const Value& value) {
  const auto* integer = std::get_if<int64_t>(&value);
  const auto* number = std::get_if<double>(&value);
  const auto* text = std::get_if<std::string>(&value);
  if (std::holds_alternative<std::monostate>(value)) return spec.default_value;
  if (spec.type == Type::kFlag && std::holds_alternative<bool>(value)) return value;
  if (spec.type == Type::kInteger && integer != nullptr) return value;
  if (spec.type == Type::kNumber && (integer != nullptr || number != nullptr)) {
    const double real = number != nullptr ? *number : static_cast<double>(*integer);
    if (real >= spec.lowest && real <= spec.highest) return real;
  }
  if (text != nullptr && std::count(spec.choices.begin(), spec.choices.end(), *text) > 0) {
    return value;
  }
  return std::nullopt;
}

std::string FixFor(const OptionSpec& spec, const Value& value) {
  const auto* text = std::get_if<std::string>(&value);
  if (spec.type == Type::kRefused) return spec.summary;
  if (spec.type == Type::kChoice && text != nullptr) return SuggestName(*text, spec.choices);
  return absl::StrCat("pass ", spec.Accepts(), ", or leave it out for ",
                      FormatValue(spec.default_value), ".");
}

}  // namespace

std::string OptionSpec::Accepts() const {
  switch (type) {
    case Type::kFlag:
      return "True or False";
    case Type::kInteger:
      return "an integer";
    case Type::kNumber:
      return std::isinf(highest) ? "a number"
                                 : absl::StrCat("a number from ", lowest, " to ", highest);
    case Type::kChoice:
      return JoinQuoted(choices, "or");
    default:
      return "None";
  }
}

OptionSpec Flag(std::string name, std::string summary) {
  return {std::move(name), Type::kFlag, false, std::move(summary)};
}

OptionSpec Integer(std::string name, Value default_value, std::string summary) {
  return {std::move(name), Type::kInteger, std::move(default_value), std::move(summary)};
}

OptionSpec Number(std::string name, double default_value, double lowest, double highest,
                  std::string summary) {
  return {std::move(name), Type::kNumber, default_value, std::move(summary), lowest, highest};
}

OptionSpec Choice(std::string name, std::string default_value, std::vector<std::string> choices,
                  std::string summary) {
  return {.name = std::move(name),
          .type = Type::kChoice,
          .default_value = std::move(default_value),
          .summary = std::move(summary),
          .choices = std::move(choices)};
}

OptionSpec Refused(std::string name, std::string fix) {
  return {std::move(name), Type::kRefused, {}, std::move(fix)};
}

Violation BadOption(const std::string& name, const std::string& actual, const std::string& expected,
                    const std::string& fix) {
  return {.reason = reason::kInvalidOption,
          .arguments = {name},
          .message = absl::StrCat(Quote(name), " is ", actual, ", but must be ", expected, "."),
          .expected = expected,
          .actual = actual,
          .fix = fix};
}

BoundOptions BoundOptions::Bind(const std::vector<OptionSpec>& specs, const Options& given,
                                Violations& violations) {
  BoundOptions bound;
  std::vector<std::string> names;
  for (const OptionSpec& spec : specs) {
    names.push_back(spec.name);
    const auto found = given.find(spec.name);
    const Value& value = found != given.end() ? found->second : spec.default_value;
    const std::optional<Value> converted = Convert(spec, value);
    bound.values_[spec.name] = converted.value_or(spec.default_value);
    if (!converted) {
      violations.push_back(
          BadOption(spec.name, FormatValue(value), spec.Accepts(), FixFor(spec, value)));
    }
  }
  for (const auto& [name, value] : given) {
    if (bound.values_.contains(name)) continue;
    violations.push_back({.reason = reason::kInvalidOption,
                          .arguments = {Clip(name)},
                          .message = "there is no option " + Quote(name) + ".",
                          .expected = JoinWords(names, "or"),
                          .actual = Clip(name),
                          .fix = SuggestName(name, names)});
  }
  return bound;
}

}  // namespace lossd::server
