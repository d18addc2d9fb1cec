#include "server/store/memory_errors.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/devices/memory_budget.h"

namespace lossd::server {

std::string DescribeResident(const std::string& name, const std::string& origin) {
  const bool is_named = !name.empty() && !name.starts_with('~');
  const std::string who = is_named ? Quote(name) : "an unnamed tensor";
  return origin.empty() ? who : absl::StrCat(who, " (", Clip(origin, 120), ")");
}

Error ForPart(Error error, MemoryPart part, const std::string& resident) {
  struct Words {
    const char* part;
    const char* fix;
  };
  static constexpr std::array<Words, 3> kWords = {{
      {"weights", "make it smaller, put it on another device, or shard it over more"},
      {"optimizer state",
       "use an optimizer with less state (row-wise Adagrad, or SGD without momentum), move it "
       "to another device, or shard it over more"},
      {"gradient",
       "move it to another device, shard it over more, or look up fewer of a table's rows in each "
       "step"},
  }};
  Violation& violation = error.violations[0];
  const bool is_final = violation.reason == reason::kOutOfMemory;
  if (!is_final && violation.reason != reason::kOverloaded) return error;
  const Words& words = kWords[static_cast<size_t>(part)];
  violation.message =
      absl::StrCat("no room for the ", words.part, " of ", resident, ": ", violation.message);
  if (is_final) violation.fix = absl::StrCat(words.fix, "; or ", kFreeMemoryFix);
  return error;
}

}  // namespace lossd::server
