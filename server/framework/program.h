#ifndef LOSSD_SERVER_FRAMEWORK_PROGRAM_H_
#define LOSSD_SERVER_FRAMEWORK_PROGRAM_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/devices/device.h"
#include "server/framework/op.h"

namespace lossd::server {

inline constexpr char kGradOutput[] = "grad_output";

// The first element of an argument that failed a check.
struct BadElement {
  int64_t index;      // Counted in row-major order.
  std::string where;  // Such as "'target'[2,0]".
  std::string value;
  std::function<int64_t(int64_t)> integer_at;  // Reads any element of an index argument.
};

// What a call will do on a device, as data: its results, its workspace, and its kernels.
//
// An op emits first without memory, which tells the engine how much to admit, and then with
// it. So the bound on memory cannot drift from the code, and an op, which only passes addresses on,
// cannot touch a device's memory or wait for it.
class Program {
 public:
  // Gives the reason, the message, what was expected, and the fix. The engine adds the rest.
  using Explain = std::function<Violation(const BadElement&)>;

  struct ResultSpec {
    // The last two are the parts of a training/gradient.h.
    enum class Role : uint8_t { kOutput, kGradient, kExtra, kAccumulated, kAccumulatedRows };

    int64_t bytes() const { return ByteCount(dtype, shape); }

    Role role;
    std::string name;
    DType dtype;
    Shape shape;
  };

  struct Check {
    std::string argument;
    int64_t slot_offset;  // In the workspace.
    Explain explain;
  };

  // Kernels that are made only when their turn comes, so that a long loop takes no memory. No turn
  // needs more scratch than the first or the last.
  struct Loop {
    int64_t turns;  // At least one.
    std::function<std::vector<Kernel>(int64_t turn)> kernels;
  };

  // A result that gets its rows only once a kernel has counted them. Both are places in results().
  struct LateResult {
    size_t values;
    size_t count;
  };

  // Kernels, and the checks that must have passed before the next stage starts.
  struct Stage {
    std::vector<Loop> loops;
    std::vector<Check> checks;
    std::optional<LateResult> counts;
  };

  // A part of the workspace that a caller can make smaller, for an error to name.
  struct WorkspaceCause {
    std::string argument;
    int64_t bytes = -1;
    std::string fix;  // A clause.
  };

  struct Memory {
    std::map<std::string, const std::byte*, std::less<>> arguments;
    std::vector<std::byte*> results;  // In the order of results().
    std::byte* workspace = nullptr;
  };

  // Emits `call`. With a null `memory`, every address in the kernels is null.
  Program(const BoundCall& call, const Memory* memory);

  const Shape& output_shape() const { return output_shape_; }
  const std::vector<ResultSpec>& results() const { return results_; }
  const std::vector<Stage>& stages() const { return stages_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }
  int64_t scratch_limit() const { return scratch_limit_; }
  const WorkspaceCause& workspace_cause() const { return workspace_cause_; }

  // The rest is for ops.

  // An argument that was not given is null.
  kernels::FloatsIn Floats(std::string_view argument) const;
  kernels::IndicesIn Indices(std::string_view argument) const;

  // Every op declares one output. Nothing is allocated for a skippable one that is not wanted.
  kernels::FloatsOut Output(DType dtype, Shape shape);
  std::optional<kernels::FloatsOut> SkippableOutput(DType dtype, Shape shape);

  // In the argument's shape and type, or in float32 if it is accumulated. Null unless it is in
  // `wrt`.
  kernels::FloatsOut Gradient(std::string_view argument);

  // For an accumulated table. Launches what `list` makes of room for a count and up to `most_rows`
  // row numbers, and gives room for the gradient of the rows that it has listed.
  float* SparseGradient(const std::string& argument, int64_t most_rows,
                        absl::FunctionRef<Kernel(int64_t* count, int64_t* rows)> list);

  void* Extra(std::string name, DType dtype, Shape shape = {});

  // The caller's, or else `default_count` ones.
  kernels::FloatsIn GradOutput(int64_t default_count);

  template <class T>
  T* Workspace(int64_t count) {
    return reinterpret_cast<T*>(WorkspaceBytes(count * int64_t{sizeof(T)}));
  }

  // `count` copies of `value`, in the workspace.
  float* Constant(float value, int64_t count = 1);

  // Bounds the kernels' scratch, which must leave each its LeastScratchBytes.
  void LimitScratch(int64_t bytes) { scratch_limit_ = bytes; }
  void ExplainWorkspace(WorkspaceCause cause) { workspace_cause_ = std::move(cause); }

  void Launch(const Kernel& kernel);
  // The loop outlives the op's `emit`, so it must own what it uses.
  void Launch(Loop loop) { stages_.back().loops.push_back(std::move(loop)); }
  void Fill(float* out, int64_t count, float value);
  void Zero(void* out, DType dtype, int64_t count);

  // A `first_bad` slot for a kernel that checks `argument`. If it is lowered, the call fails at the
  // next AwaitChecks, or at its end.
  int64_t* NewCheck(std::string argument, Explain explain);

  // Copies an index argument as int64, with a check of the range that `rule` gives.
  const int64_t* WidenIndices(const std::string& argument, kernels::WidenIndices rule,
                              Explain explain);

  void AwaitChecks() { stages_.emplace_back(); }

 private:
  const std::byte* AddressOf(std::string_view argument) const;
  std::byte* AddResult(ResultSpec spec);
  std::byte* WorkspaceBytes(int64_t bytes);

  const BoundCall& call_;
  const Memory* const memory_;
  Shape output_shape_;
  std::vector<ResultSpec> results_;
  std::vector<Stage> stages_ = {{}};
  int64_t workspace_bytes_ = 0;
  int64_t scratch_limit_ = kTooLarge;
  WorkspaceCause workspace_cause_;
};

inline kernels::Matrix Transposed(kernels::Matrix matrix) {
  return {matrix.values, matrix.column_stride, matrix.row_stride};
}

// From element `first` on. Null stays null.
template <class T>
T* From(T* elements, int64_t first) {
  return elements == nullptr ? nullptr : elements + first;
}
inline kernels::FloatsIn From(kernels::FloatsIn in, int64_t first) {
  return {From(static_cast<const std::byte*>(in.data), first * ElementSize(in.type)), in.type};
}
inline kernels::FloatsOut From(kernels::FloatsOut out, int64_t first) {
  return {From(static_cast<std::byte*>(out.data), first * ElementSize(out.type)), out.type};
}
inline kernels::Upstream From(kernels::Upstream upstream, int64_t first) {
  return {From(upstream.values, upstream.per_loss ? first : 0), upstream.per_loss};
}

// The type of a result that follows an argument of `dtype`: no result is float64.
inline DType ResultType(DType dtype) { return dtype == DType::kFloat64 ? DType::kFloat32 : dtype; }

}  // namespace lossd::server

#endif  // LOSSD_SERVER_FRAMEWORK_PROGRAM_H_
