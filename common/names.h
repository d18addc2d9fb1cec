// The names of jobs and checkpoints.

#ifndef LOSSD_COMMON_NAMES_H_
#define LOSSD_COMMON_NAMES_H_

#include <string>
#include <string_view>

#include "lossd/error.h"

namespace lossd {

// The header by which a request names its job.
inline constexpr char kJobHeader[] = "lossd-job";

// Up to 100 letters, digits, '.', '_' and '-', which are safe in a path, a header and a log.
bool IsPlainName(std::string_view name);

Status CheckJobName(const std::string& name);
Status CheckCheckpointName(const std::string& name);

}  // namespace lossd

#endif  // LOSSD_COMMON_NAMES_H_
