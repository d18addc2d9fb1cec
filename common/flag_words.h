#ifndef LOSSD_COMMON_FLAG_WORDS_H_
#define LOSSD_COMMON_FLAG_WORDS_H_

#include <set>
#include <string>
#include <vector>

#include "lossd/error.h"

namespace lossd {

// What a program's flags hold, by their names without dashes.
struct FlagKinds {
  std::set<std::string> paths;  // Or addresses, which may be unix:PATH.
  std::set<std::string> lists;  // A second one is refused, since it would replace the first.
  std::set<std::string> texts;  // Taken as they are, even if empty.
};

// A command line in the form that Abseil takes as it was meant: each --flagfile is read in place,
// and each value is rid of quotes and stray spaces, and has its "~" expanded. What is unclear is
// refused by name. Words that are no known flag stay as they are.
Result<std::vector<std::string>> TidyFlags(const std::vector<std::string>& words,
                                           const FlagKinds& kinds);

}  // namespace lossd

#endif  // LOSSD_COMMON_FLAG_WORDS_H_
