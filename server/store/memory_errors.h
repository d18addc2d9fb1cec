#ifndef LOSSD_SERVER_STORE_MEMORY_ERRORS_H_
#define LOSSD_SERVER_STORE_MEMORY_ERRORS_H_

#include <string>

#include "lossd/error.h"

namespace lossd::server {

enum class MemoryPart : uint8_t { kWeights, kState, kGradient };

// How a message speaks of a resident: by its name if it has one, and by its origin.
std::string DescribeResident(const std::string& name, const std::string& origin);

// Says which part of `resident`, as described, a refusal of memory was for, and what would make
// that part smaller. Any other error is left as it is.
Error ForPart(Error error, MemoryPart part, const std::string& resident);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STORE_MEMORY_ERRORS_H_
