// What the programs read from files that their flags name.

#ifndef LOSSD_COMMON_SECRETS_H_
#define LOSSD_COMMON_SECRETS_H_

#include <string>

#include "lossd/error.h"

namespace lossd {

// The text, without byte order marks. Empty for an empty `path`. A file that is empty, or in
// UTF-16, is an error, which blames `flag`.
Result<std::string> ReadFlagFile(const std::string& flag, const std::string& path);

// From the file of --token_file, else from LOSSD_TOKEN; empty if neither is set. No error quotes
// it.
Result<std::string> ReadToken(const std::string& path);

}  // namespace lossd

#endif  // LOSSD_COMMON_SECRETS_H_
