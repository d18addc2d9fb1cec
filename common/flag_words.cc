#include "common/flag_words.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include "absl/flags/reflection.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/macros.h"
#include "common/secrets.h"
#include "common/text.h"

namespace lossd {
namespace {

constexpr char kFlagFile[] = "flagfile";
constexpr int kDeepestFile = 8;

Violation Unclear(const std::string& name, const std::string& problem, const std::string& fix) {
  return {.reason = reason::kInvalidOption,
          .arguments = {"--" + name},
          .message = absl::StrCat("--", name, " ", problem, "."),
          .fix = fix};
}

// It is most likely a variable that was not set.
Violation Empty(const std::string& name) {
  return Unclear(name, "is empty", "give it a value, or leave it out.");
}

// Of "--name", "-name" or "--name=value".
std::string NameIn(std::string_view word) {
  if (!absl::ConsumePrefix(&word, "--") && !absl::ConsumePrefix(&word, "-")) return "";
  return std::string(word.substr(0, word.find('=')));
}

bool IsQuote(char c) { return c == '"' || c == '\''; }

std::string_view Bare(std::string_view value) {
  value = absl::StripAsciiWhitespace(value);
  const bool is_quoted =
      value.size() > 1 && IsQuote(value.front()) && value.back() == value.front();
  return is_quoted ? value.substr(1, value.size() - 2) : value;
}

bool IsMeantForAShell(std::string_view path) {
  for (size_t i = 0; i + 1 < path.size(); ++i) {
    const char next = path[i + 1];
    if (path[i] == '$' && (absl::ascii_isalpha(next) || next == '_' || next == '{' || next == '('))
      return true;
    if (absl::ascii_isspace(path[i]) && path.substr(i + 1).starts_with('#')) return true;
  }
  const auto ends_in = [&](std::string_view q) { return path.starts_with(q) || path.ends_with(q); };
  return path.starts_with('~') ||
         std::ranges::any_of(std::array{"\"", "'", "“", "”", "‘", "’"}, ends_in);
}

// No shell expands the "~" of --flag=~/x, and nothing at all is expanded in a file or a container.
Result<std::string> TidyPath(const std::string& name, std::string_view path) {
  path = Bare(path);
  const std::string scheme = absl::ConsumePrefix(&path, "unix:") ? "unix:" : "";
  // One that is there as it is written may hold checkpoints.
  std::error_code ignored;
  if (!IsMeantForAShell(path) || std::filesystem::exists(path, ignored))
    return absl::StrCat(scheme, path);
  const char* const home = std::getenv("HOME");  // NOLINT(concurrency-mt-unsafe)
  const bool is_in_home =
      path == "~" || (path.starts_with("~/") && !IsMeantForAShell(path.substr(1)));
  if (is_in_home && home != nullptr && *home != '\0')
    return absl::StrCat(scheme, home, path.substr(1));
  return Unclear(name, "is " + Quote(path) + ", which only a shell would understand",
                 "write the path out, with no variable, quote or comment. It may start with ~/.");
}

class Tidier {
 public:
  explicit Tidier(const FlagKinds& kinds) : kinds_(kinds) {}

  Status AddWords(const std::vector<std::string>& words) {
    for (auto word = words.begin(); word != words.end(); ++word) {
      if (*word == "--") {
        tidy_.insert(tidy_.end(), word, words.end());
        break;
      }
      const absl::CommandLineFlag* const flag = absl::FindCommandLineFlag(NameIn(*word));
      const bool takes_next = flag != nullptr && !flag->IsOfType<bool>() &&
                              !absl::StrContains(*word, '=') && word + 1 != words.end();
      if (takes_next && word[1].starts_with("--")) return Empty(NameIn(*word));
      LOSSD_RETURN_IF_ERROR(Add(takes_next ? absl::StrCat(word[0], "=", word[1]) : *word, 0));
      if (takes_next) ++word;
    }
    return Ok{};
  }

  const std::vector<std::string>& tidy() const { return tidy_; }

 private:
  Status Add(const std::string& word, int depth) {
    const std::string name = NameIn(word);
    const size_t equals = word.find('=');
    if (equals == std::string::npos || absl::FindCommandLineFlag(name) == nullptr ||
        kinds_.texts.contains(name)) {
      tidy_.push_back(word);
      return Ok{};
    }
    const std::string_view value = Bare(std::string_view(word).substr(equals + 1));
    if (value.find_first_not_of(", ") == std::string_view::npos) return Empty(name);
    const bool is_list = kinds_.lists.contains(name);
    if (is_list && !seen_.insert(name).second) {
      return Unclear(name, "is given twice",
                     "give it once, with commas between its values, or semicolons between pools.");
    }
    std::vector<std::string> items = {std::string(value)};
    if (kinds_.paths.contains(name) || name == kFlagFile) {
      if (is_list || name == kFlagFile) items = absl::StrSplit(value, ',', absl::SkipWhitespace());
      for (std::string& item : items) {
        LOSSD_ASSIGN_OR_RETURN(item, TidyPath(name, item));
        if (name == kFlagFile) LOSSD_RETURN_IF_ERROR(AddFile(item, depth + 1));
      }
    }
    if (name != kFlagFile)
      tidy_.push_back(absl::StrCat("--", name, "=", absl::StrJoin(items, ",")));
    return Ok{};
  }

  Status AddFile(const std::string& path, int depth) {
    if (depth > kDeepestFile) return Unclear(kFlagFile, "names itself", "take that line out.");
    if (std::error_code ignored; std::filesystem::file_size(path, ignored) == 0) return Ok{};
    LOSSD_ASSIGN_OR_RETURN(const std::string text, ReadFlagFile("--flagfile", path));
    for (std::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
      line = absl::StripAsciiWhitespace(line);
      if (line.empty() || line.starts_with('#') || line.starts_with("//")) continue;
      if (!IsOneFlag(line)) {
        return Unclear(kFlagFile, Clip(path, 200) + " has the line '" + Clip(line, 200) + "'",
                       "give each --flag=value, and each comment, a line of its own. Put a value "
                       "that has spaces in quotes.");
      }
      LOSSD_RETURN_IF_ERROR(Add(std::string(line), depth));
    }
    return Ok{};
  }

  // Spaces may be part of a path, unless what follows them is a flag, a comment or a backslash.
  static bool IsOneFlag(std::string_view line) {
    const std::pair<std::string_view, std::string_view> sides =
        absl::StrSplit(line, absl::MaxSplits('=', 1));
    const auto [name, value] = sides;
    if (NameIn(name).empty() || std::ranges::any_of(name, absl::ascii_isspace)) return false;
    if (const std::string_view bare = Bare(value); bare.size() != value.size() && IsQuote(value[0]))
      return !absl::StrContains(bare, value[0]);
    for (size_t i = 1; i < value.size(); ++i) {
      const std::string_view rest = value.substr(i);
      const bool starts_more = rest.starts_with("--") || rest.starts_with("//") ||
                               rest.starts_with('#') || rest.starts_with(';') || rest == "\\";
      if (absl::ascii_isspace(value[i - 1]) && starts_more) return false;
    }
    return true;
  }

  const FlagKinds& kinds_;
  std::set<std::string> seen_;
  std::vector<std::string> tidy_;
};

}  // namespace

Result<std::vector<std::string>> TidyFlags(const std::vector<std::string>& words,
                                           const FlagKinds& kinds) {
  Tidier tidier(kinds);
  LOSSD_RETURN_IF_ERROR(tidier.AddWords(words));
  return tidier.tidy();
}

}  // namespace lossd
