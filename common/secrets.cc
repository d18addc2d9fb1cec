#include "common/secrets.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/macros.h"

namespace lossd {

namespace {

// Files that were joined, as a chain of certificates is, may each have brought one.
std::string WithoutByteOrderMarks(const std::string& text) {
  return absl::StrReplaceAll(text, {{"\xef\xbb\xbf", ""}});
}

}  // namespace

Result<std::string> ReadFlagFile(const std::string& flag, const std::string& path) {
  if (path.empty()) return std::string();
  const auto bad = [&](const std::string& problem, const std::string& fix) {
    return Violation{.reason = reason::kInvalidOption,
                     .arguments = {flag},
                     .message = absl::StrCat(flag, " names a file that ", problem, "."),
                     .fix = fix};
  };
  std::ostringstream text;
  if (!(text << std::ifstream(path).rdbuf())) {
    return bad("is empty, or cannot be read",
               "give it the path of a file that this process may read.");
  }
  if (text.view().find('\0') != std::string::npos)
    return bad("is in UTF-16, or is not text", "save it as text, in UTF-8.");
  return WithoutByteOrderMarks(text.str());
}

Result<std::string> ReadToken(const std::string& path) {
  LOSSD_ASSIGN_OR_RETURN(std::string token, ReadFlagFile("--token_file", path));
  if (path.empty()) {
    const char* const variable = std::getenv("LOSSD_TOKEN");  // NOLINT(concurrency-mt-unsafe)
    if (variable == nullptr) return token;
    token = WithoutByteOrderMarks(variable);
  }
  absl::StripAsciiWhitespace(&token);
  // An empty one is most likely a secret that failed to arrive, and must not open the server.
  if (!token.empty() && std::ranges::all_of(token, absl::ascii_isgraph)) return token;
  const std::string source = path.empty() ? "LOSSD_TOKEN" : "--token_file";
  return Violation{.reason = reason::kInvalidOption,
                   .arguments = {source},
                   .message = source + " is blank, or has a character that a token cannot have.",
                   .fix = "use one word of printable ASCII, as from `openssl rand -hex 32`."};
}

}  // namespace lossd
