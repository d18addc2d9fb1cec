#ifndef LOSSD_COMMON_FLAGS_H_
#define LOSSD_COMMON_FLAGS_H_

#include <string>
#include <vector>

#include "common/flag_words.h"

namespace lossd {

// Parses the Abseil flags, so that --help lists the program's own and --version works, and returns
// the other words after the program's name. Exits on a bad flag.
std::vector<std::string> ParseFlags(int argc, char** argv, const std::string& usage,
                                    const FlagKinds& kinds);

}  // namespace lossd

#endif  // LOSSD_COMMON_FLAGS_H_
