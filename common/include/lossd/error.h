#ifndef LOSSD_ERROR_H_
#define LOSSD_ERROR_H_

#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "lossd/tensor.h"

namespace lossd {

// The reasons that this version knows. A later server may send others.
namespace reason {
inline constexpr char kDeviceMismatch[] = "DEVICE_MISMATCH";
inline constexpr char kShapeMismatch[] = "SHAPE_MISMATCH";
inline constexpr char kDTypeMismatch[] = "DTYPE_MISMATCH";
inline constexpr char kIndexOutOfRange[] = "INDEX_OUT_OF_RANGE";
inline constexpr char kInvalidOffsets[] = "INVALID_OFFSETS";
inline constexpr char kInvalidValue[] = "INVALID_VALUE";
inline constexpr char kInvalidOption[] = "INVALID_OPTION";
inline constexpr char kMissingArgument[] = "MISSING_ARGUMENT";
inline constexpr char kUnknownArgument[] = "UNKNOWN_ARGUMENT";
inline constexpr char kMalformedTensor[] = "MALFORMED_TENSOR";
inline constexpr char kLimitExceeded[] = "LIMIT_EXCEEDED";
inline constexpr char kUnknownOp[] = "UNKNOWN_OP";
inline constexpr char kUnknownDevice[] = "UNKNOWN_DEVICE";
inline constexpr char kUnknownPool[] = "UNKNOWN_POOL";
inline constexpr char kUnknownJob[] = "UNKNOWN_JOB";
inline constexpr char kTensorNotFound[] = "TENSOR_NOT_FOUND";
inline constexpr char kTensorExists[] = "TENSOR_EXISTS";
inline constexpr char kStaleVersion[] = "STALE_VERSION";
inline constexpr char kStateLost[] = "STATE_LOST";
inline constexpr char kRankMissing[] = "RANK_MISSING";
inline constexpr char kRanksDisagree[] = "RANKS_DISAGREE";
inline constexpr char kInUse[] = "IN_USE";
inline constexpr char kCheckpointNotFound[] = "CHECKPOINT_NOT_FOUND";
inline constexpr char kCheckpointDamaged[] = "CHECKPOINT_DAMAGED";
inline constexpr char kDiskFull[] = "DISK_FULL";
inline constexpr char kDiskFailed[] = "DISK_FAILED";
inline constexpr char kOutOfMemory[] = "OUT_OF_MEMORY";
inline constexpr char kOverloaded[] = "OVERLOADED";
inline constexpr char kDeviceFailed[] = "DEVICE_FAILED";
inline constexpr char kShuttingDown[] = "SHUTTING_DOWN";
inline constexpr char kUnauthenticated[] = "UNAUTHENTICATED";
}  // namespace reason

// One fault.
struct Violation {
  std::string reason;
  std::vector<std::string> arguments;  // The arguments, options or request fields at fault.
  std::string message;                 // A whole sentence.
  std::string expected;
  std::string actual;
  std::optional<std::vector<int64_t>> position;  // Of the first bad element.
  std::string fix;                               // Reads on from "Fix: ".
  std::optional<int> call_index;
};

struct ArgumentSummary {
  std::string name;
  DType dtype = {};
  Shape shape;
  std::string device;  // Empty if unplaced.
  std::string origin;
  int call_index = 0;
};

struct Error {
  // Stands alone: the faults, a table of the arguments, and the fixes.
  std::string Message() const;

  // The first violation's.
  const std::string& reason() const { return violations.front().reason; }

  std::vector<Violation> violations;       // Never empty in a Result.
  std::vector<ArgumentSummary> arguments;  // Every argument of the calls at fault.
  int dropped_violations = 0;              // Those that did not fit on the wire.
  int dropped_arguments = 0;
};

// A value or an error. Asking for the one that it does not hold throws std::bad_variant_access.
template <class T>
class [[nodiscard]] Result {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Result(T value) : state_(std::move(value)) {}
  Result(Error error) : state_(std::move(error)) {}
  Result(Violation violation) : state_(Error{{std::move(violation)}, {}}) {}
  // NOLINTEND(google-explicit-constructor)

  bool ok() const { return state_.index() == 0; }

  T& operator*() & { return std::get<0>(state_); }
  const T& operator*() const& { return std::get<0>(state_); }
  T operator*() && { return std::get<0>(std::move(state_)); }
  T* operator->() { return &std::get<0>(state_); }
  const T* operator->() const { return &std::get<0>(state_); }

  const Error& error() const& { return std::get<1>(state_); }
  Error error() && { return std::get<1>(std::move(state_)); }

 private:
  std::variant<T, Error> state_;
};

struct Ok {};
using Status = Result<Ok>;

}  // namespace lossd

#endif  // LOSSD_ERROR_H_
