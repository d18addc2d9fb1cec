#ifndef LOSSD_SERVER_ENGINE_TENSOR_CHECKS_H_
#define LOSSD_SERVER_ENGINE_TENSOR_CHECKS_H_

#include <string>

#include "server/engine/request.h"

namespace lossd::server {

// After these pass, no product of the tensor's sizes can overflow. `name` is whom to blame.
Status CheckLayout(const std::string& name, DType dtype, const Shape& shape);
Status CheckInline(const std::string& name, const InlineTensor& tensor);

// A failed allocation, as the fault of `argument`; but a failed device is nobody's fault.
Error Blaming(Error error, const std::string& argument);

// "`name` `problem`."
Violation Malformed(const std::string& name, const std::string& problem, const std::string& fix);

// "`what` has `actual` `units`, but the most is `limit`."
Violation TooMany(const std::string& what, const std::string& units, size_t actual, size_t limit,
                  const std::string& fix);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_TENSOR_CHECKS_H_
