#include "server/engine/tensor_checks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::server {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 40;

Violation Unexpected(const std::string& name, const std::string& expected,
                     const std::string& actual, const std::string& fix) {
  Violation violation =
      Malformed(name, absl::StrCat("has ", actual, ", but needs ", expected), fix);
  violation.expected = expected;
  violation.actual = actual;
  return violation;
}

}  // namespace

Error Blaming(Error error, const std::string& argument) {
  if (error.reason() != reason::kDeviceFailed) error.violations.front().arguments = {argument};
  return error;
}

Violation Malformed(const std::string& name, const std::string& problem, const std::string& fix) {
  return {.reason = reason::kMalformedTensor,
          .arguments = {Clip(name)},
          .message = absl::StrCat(Quote(name), " ", problem, "."),
          .fix = fix};
}

Violation TooMany(const std::string& what, const std::string& units, size_t actual, size_t limit,
                  const std::string& fix) {
  return {.reason = reason::kLimitExceeded,
          .arguments = {Clip(what)},
          .message = absl::StrCat(Quote(what), " has ", actual, " ", units, ", but the most is ",
                                  limit, "."),
          .expected = absl::StrCat("at most ", limit),
          .actual = absl::StrCat(actual),
          .fix = fix};
}

Status CheckLayout(const std::string& name, DType dtype, const Shape& shape) {
  if (DTypeName(dtype).empty()) {
    return Unexpected(name, "a dtype", "none that this server knows", "set its dtype.");
  }
  if (shape.size() > kMaxRank) {
    return TooMany(name, "axes", shape.size(), kMaxRank, "merge some of its axes.");
  }
  if (std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size < 0; })) {
    return Unexpected(name, "sizes of 0 or more", "the shape " + FormatShape(shape),
                      "write out every size; -1 is not inferred.");
  }
  // An empty tensor's other sizes count too, since results are shaped from them.
  Shape sizes = shape;
  std::erase(sizes, 0);
  if (ElementCount(sizes) > kMaxElements) {
    return Violation{.reason = reason::kLimitExceeded,
                     .arguments = {Clip(name)},
                     .message = absl::StrCat(Quote(name), " has the shape ", FormatShape(shape),
                                             ", whose sizes multiply to more than 2^40."),
                     .expected = "at most 2^40 elements",
                     .actual = FormatShape(shape),
                     .fix = "check its shape, or split it."};
  }
  return Ok{};
}

Status CheckInline(const std::string& name, const InlineTensor& tensor) {
  LOSSD_RETURN_IF_ERROR(CheckLayout(name, tensor.dtype, tensor.shape));
  const int64_t expected = tensor.streamed ? 0 : ByteCount(tensor.dtype, tensor.shape);
  if (std::ssize(tensor.bytes) == expected) return Ok{};
  return Unexpected(
      name,
      absl::StrCat(expected, " for a ", tensor.streamed ? "streamed " : "",
                   FormatType(tensor.dtype, tensor.shape)),
      absl::StrCat(tensor.bytes.size(), " bytes"),
      "send each element once, in row-major order; only the stream RPCs take 'streamed' tensors.");
}

}  // namespace lossd::server
