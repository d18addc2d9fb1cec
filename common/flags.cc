#include "common/flags.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>

#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "common/text.h"

namespace lossd {
namespace {

// The program's own, without Abseil's.
std::map<std::string, const absl::CommandLineFlag*> OwnFlags() {
  std::map<std::string, const absl::CommandLineFlag*> flags;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    const std::string file = flag->Filename();
    if (file.ends_with("main.cc") || file.ends_with("_flags.cc"))
      flags["--" + std::string(name)] = flag;
  }
  return flags;
}

// Abseil's own help is organised by source file, and exits with a failure.
void PrintHelp(const std::string& usage) {
  std::cout << usage << "\n\nFlags:\n";
  for (const auto& [name, flag] : OwnFlags()) {
    const std::string fallback = flag->DefaultValue();
    std::cout << "  " << name << (fallback.empty() ? "" : "=") << fallback << "\n      "
              << flag->Help() << "\n";
  }
}

// Abseil goes on to refuse the flag, but suggests nothing.
void SuggestIfMisspelt(const std::string& word) {
  const std::string given = word.substr(0, word.find('='));
  if (!given.starts_with("--") || given.starts_with("--no")) return;
  if (absl::FindCommandLineFlag(given.substr(2)) != nullptr) return;
  std::vector<std::string> names;
  for (const auto& [name, flag] : OwnFlags()) names.push_back(name);
  if (const auto nearest = Nearest(given, names)) {
    std::cerr << "Did you mean " << *nearest << "?\n";
  }
}

}  // namespace

std::vector<std::string> ParseFlags(int argc, char** argv, const std::string& usage,
                                    const FlagKinds& kinds) {
  const auto asks_for_help = [](std::string_view word) { return word == "--help" || word == "-h"; };
  if (std::any_of(argv + 1, argv + argc, asks_for_help)) {
    PrintHelp(usage);
    std::exit(EXIT_SUCCESS);
  }
  Result<std::vector<std::string>> tidy = TidyFlags({argv + 1, argv + argc}, kinds);
  if (!tidy.ok()) {
    std::cerr << tidy.error().Message() << '\n';
    std::exit(EXIT_FAILURE);
  }
  std::ranges::for_each(*tidy, SuggestIfMisspelt);
  std::vector<char*> arguments = {argv[0]};
  for (std::string& word : *tidy) arguments.push_back(word.data());
  absl::SetProgramUsageMessage(usage);
  absl::FlagsUsageConfig config;
  config.version_string = [] { return "lossd " LOSSD_VERSION "\n"; };
  absl::SetFlagsUsageConfig(config);
  const std::vector<char*> words =
      absl::ParseCommandLine(static_cast<int>(arguments.size()), arguments.data());
  return {words.begin() + 1, words.end()};
}

}  // namespace lossd
