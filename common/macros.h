#ifndef LOSSD_COMMON_MACROS_H_
#define LOSSD_COMMON_MACROS_H_

#include <utility>

#include "lossd/error.h"

#define LOSSD_JOIN_EXPANDED(a, b) a##b
#define LOSSD_JOIN(a, b) LOSSD_JOIN_EXPANDED(a, b)

#define LOSSD_RETURN_IF_ERROR(...) \
  if (auto lossd_result = (__VA_ARGS__); !lossd_result.ok()) return std::move(lossd_result).error()

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define LOSSD_ASSIGN_OR_RETURN(target, ...)                        \
  auto LOSSD_JOIN(lossd_result_, __LINE__) = (__VA_ARGS__);        \
  if (!LOSSD_JOIN(lossd_result_, __LINE__).ok())                   \
    return std::move(LOSSD_JOIN(lossd_result_, __LINE__)).error(); \
  target = *std::move(LOSSD_JOIN(lossd_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

#endif  // LOSSD_COMMON_MACROS_H_
