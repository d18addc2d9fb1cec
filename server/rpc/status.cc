#include "server/rpc/status.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/text.h"
#include "google/rpc/status.pb.h"
#include "proto/convert.h"
#include "server/engine/request.h"

namespace lossd::server {
namespace {

// Clients may drop trailers of over 8 KiB, and the error with them.
constexpr size_t kTrailerBytes = 7000;
constexpr size_t kMessageBytes = 1200;
constexpr int kRetryNanoseconds = 100'000'000;

grpc::StatusCode CodeOf(const std::string& why) {
  static constexpr std::pair<const char*, grpc::StatusCode> kCodes[] = {
      {reason::kUnknownOp, grpc::NOT_FOUND},
      {reason::kUnknownDevice, grpc::NOT_FOUND},
      {reason::kUnknownPool, grpc::NOT_FOUND},
      {reason::kUnknownJob, grpc::NOT_FOUND},
      {reason::kTensorNotFound, grpc::NOT_FOUND},
      {reason::kTensorExists, grpc::ALREADY_EXISTS},
      {reason::kStaleVersion, grpc::FAILED_PRECONDITION},
      {reason::kStateLost, grpc::FAILED_PRECONDITION},
      {reason::kRankMissing, grpc::FAILED_PRECONDITION},
      {reason::kRanksDisagree, grpc::FAILED_PRECONDITION},
      {reason::kInUse, grpc::FAILED_PRECONDITION},
      {reason::kCheckpointNotFound, grpc::NOT_FOUND},
      {reason::kCheckpointDamaged, grpc::DATA_LOSS},
      {reason::kDiskFull, grpc::RESOURCE_EXHAUSTED},
      {reason::kDiskFailed, grpc::INTERNAL},
      {reason::kOutOfMemory, grpc::RESOURCE_EXHAUSTED},
      {reason::kOverloaded, grpc::RESOURCE_EXHAUSTED},
      {reason::kDeviceFailed, grpc::UNAVAILABLE},
      {reason::kShuttingDown, grpc::UNAVAILABLE},
      {reason::kUnauthenticated, grpc::UNAUTHENTICATED},
      {Cancellation::kReason, grpc::CANCELLED},
  };
  for (const auto& [name, code] : kCodes) {
    if (why == name) return code;
  }
  return grpc::INVALID_ARGUMENT;
}

// The first `count` violations, each cut so that one always fits, and their calls' arguments.
Error Head(const Error& error, size_t count) {
  Error head = {.dropped_violations = static_cast<int>(error.violations.size() - count)};
  for (size_t i = 0; i < count; ++i) {
    Violation& violation = head.violations.emplace_back(error.violations[i]);
    violation.message = Clip(violation.message, 400);
    violation.fix = Clip(violation.fix, 300);
    violation.expected = Clip(violation.expected, 200);
    violation.actual = Clip(violation.actual, 200);
  }
  for (const ArgumentSummary& argument : error.arguments) {
    const auto is_its_call = [&](const Violation& v) {
      return v.call_index == argument.call_index;
    };
    if (std::any_of(head.violations.begin(), head.violations.end(), is_its_call)) {
      head.arguments.push_back(argument);
    } else {
      ++head.dropped_arguments;
    }
  }
  return head;
}

// Drops later violations, and then arguments, until the rest fits.
template <class Fits>
Error Trim(const Error& error, Fits fits) {
  constexpr size_t kMostViolations = 16;
  size_t count = std::min(error.violations.size(), kMostViolations);
  Error head = Head(error, count);
  while (count > 1 && !fits(head)) head = Head(error, --count);
  while (!head.arguments.empty() && !fits(head)) {
    head.arguments.pop_back();
    ++head.dropped_arguments;
  }
  return head;
}

std::string Details(const Error& error, const std::string& message) {
  const std::string& why = error.reason();
  google::rpc::Status status;
  status.set_code(CodeOf(why));
  status.set_message(message);
  const auto add_detail = [&](const google::protobuf::Message& detail) {
    if (!status.add_details()->PackFrom(detail)) status.mutable_details()->RemoveLast();
  };

  google::rpc::ErrorInfo info;
  info.set_reason(why);
  info.set_domain("lossd");
  (*info.mutable_metadata())["arguments"] = absl::StrJoin(error.violations[0].arguments, ",");
  add_detail(info);

  google::rpc::BadRequest bad_request;
  for (const Violation& violation : error.violations) {
    for (const std::string& argument : violation.arguments) {
      auto& field = *bad_request.add_field_violations();
      field.set_field(argument);
      field.set_description(&argument == violation.arguments.data() ? violation.message
                                                                    : violation.reason);
    }
  }
  add_detail(bad_request);

  if (why == reason::kOverloaded || CodeOf(why) == grpc::UNAVAILABLE) {
    google::rpc::RetryInfo retry;
    retry.mutable_retry_delay()->set_nanos(kRetryNanoseconds);
    add_detail(retry);
  }
  add_detail(ToProto(error));
  return status.SerializeAsString();
}

size_t PercentEncodedSize(const std::string& text) {
  const auto is_escaped = [](unsigned char byte) {
    return byte < ' ' || byte > '~' || byte == '%';
  };
  return text.size() + 2 * std::count_if(text.begin(), text.end(), is_escaped);
}

}  // namespace

grpc::Status ToGrpcStatus(const Error& error) {
  const std::string message = Trim(error, [](const Error& head) {
                                return PercentEncodedSize(head.Message()) <= kMessageBytes;
                              }).Message();
  const Error detailed = Trim(error, [&](const Error& head) {
    const size_t base64_size = Details(head, message).size() * 4 / 3;
    return PercentEncodedSize(message) + base64_size <= kTrailerBytes;
  });
  return {CodeOf(error.reason()), message, Details(detailed, message)};
}

std::string ReasonOf(const grpc::Status& status) {
  if (status.ok()) return "OK";
  google::rpc::Status rich;
  google::rpc::ErrorInfo info;
  const bool has_reason = rich.ParseFromString(status.error_details()) && rich.details_size() > 0 &&
                          rich.details(0).UnpackTo(&info);
  if (has_reason) return info.reason();
  return status.error_code() == grpc::CANCELLED ? Cancellation::kReason : "OTHER";
}

}  // namespace lossd::server
