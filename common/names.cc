#include "common/names.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/text.h"

namespace lossd {
namespace {

Status CheckPlainName(const std::string& name, const std::string& field, const std::string& of) {
  if (IsPlainName(name)) return Ok{};
  return Violation{.reason = reason::kInvalidValue,
                   .arguments = {field},
                   .message = Quote(name) + " cannot be the name of a " + of + ".",
                   .actual = Clip(name),
                   .fix = "use 1 to 100 letters, digits, '.', '_' and '-'."};
}

}  // namespace

bool IsPlainName(std::string_view name) {
  constexpr size_t kMostBytes = 100;
  const auto is_allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  return !name.empty() && name.size() <= kMostBytes && std::ranges::all_of(name, is_allowed);
}

Status CheckJobName(const std::string& name) { return CheckPlainName(name, "job", "job"); }

Status CheckCheckpointName(const std::string& name) {
  return CheckPlainName(name, "name", "checkpoint");
}

}  // namespace lossd
