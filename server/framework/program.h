// What an op's `emit` writes its CallPlan with.

#ifndef LOSSD_SERVER_FRAMEWORK_PROGRAM_H_
#define LOSSD_SERVER_FRAMEWORK_PROGRAM_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/framework/plan.h"

namespace lossd::server {

inline constexpr char kGradOutput[] = "grad_output";

class Program;

// One of a call's devices. It is valid while its op emits.
class Site {
 public:
  int index() const { return index_; }
  bool is_home() const;
  // Whether its kernels may use home's memory, as home's own do, and those of CPUs.
  bool reaches_home() const;

  template <class T>
  T* Workspace(int64_t count) {
    return reinterpret_cast<T*>(WorkspaceBytes(count * int64_t{sizeof(T)}));
  }
  kernels::FloatsOut Workspace(DType dtype, const Shape& shape) {
    return {WorkspaceBytes(ByteCount(dtype, shape)), dtype};
  }

  // `count` copies of `value`, in the workspace.
  float* Constant(float value, int64_t count = 1);

  // A copy in the workspace, for the kernels of this stage and later ones.
  template <class T>
  const T* Upload(const std::vector<T>& values) {
    return static_cast<const T*>(UploadBytes(std::as_bytes(std::span(values))));
  }

  void Launch(const Kernel& kernel);
  // The loop outlives the op's `emit`, so it must own what it uses.
  void Launch(int64_t turns, std::function<std::vector<Kernel>(int64_t turn)> kernels);
  void Fill(float* out, int64_t count, float value);
  void Zero(void* out, DType dtype, int64_t count);

  // Copies what `source` wrote before the last Join, ahead of this site's kernels since then.
  void Fetch(const Site& source, const void* from, void* to, int64_t bytes);

  // The same for `count` elements at home, into room for `most`. If it reaches home, it
  // gives them as they are.
  template <class T>
  T* Receive(T* from, int64_t count, int64_t most) {
    return static_cast<T*>(
        ReceiveBytes(from, count * int64_t{sizeof(T)}, most * int64_t{sizeof(T)}));
  }
  kernels::FloatsIn Receive(kernels::FloatsIn from, int64_t count, int64_t most);
  template <class Elements>
  Elements Receive(Elements from, int64_t count) {
    return Receive(from, count, count);
  }

  // Has the host read words at the end of the stage. Returns the first one's slot.
  size_t Read(const int64_t* words, int64_t count = 1);

 protected:
  Site(Program& program, int index) : program_(&program), index_(index) {}

  Program& program() const { return *program_; }

 private:
  std::byte* WorkspaceBytes(int64_t bytes);
  const void* UploadBytes(ByteSpan bytes);
  void* ReceiveBytes(const void* from, int64_t bytes, int64_t most);

  Program* program_;
  int index_;
};

// A site's share of the shardable arguments. A call without shards has one, which is everything.
class Shard : public Site {
 public:
  Shard(Program& program, int index, RowRange rows, int64_t worked_rows)
      : Site(program, index), rows_(rows), worked_rows_(worked_rows) {}

  RowRange rows() const { return rows_; }

  // Its rows of an argument, or null without that. Those that lie elsewhere travel: Join first.
  kernels::FloatsIn Floats(std::string_view argument);

  // Its rows of Program::Gradient. Those that belong elsewhere go there at the end. Rows past the
  // last shard's are zeros.
  kernels::FloatsOut Gradient(std::string_view argument);

  using ListRows = absl::FunctionRef<Kernel(int64_t* count, int64_t* rows)>;

  // For an accumulated table. Launches what `list` makes of room for a count and up to `most_rows`
  // row numbers, and gives room for the gradient of the rows that it has listed. That room is
  // admitted only if it is small. Else it waits for the count, unless `late_rows` is to bound it.
  float* SparseGradient(const std::string& argument, int64_t most_rows,
                        std::optional<int64_t> late_rows, ListRows list);
  // The same, but it gives room for the gradient's terms.
  std::byte* UnsummedGradient(const std::string& argument, const TermsLayout& layout,
                              ListRows list);

 private:
  // Where an argument's rows, or its gradient's, lie on one site.
  struct Piece {
    int site;
    RowRange rows;
    std::byte* address;
  };

  // Returns the slot of their count.
  size_t AddListedRows(const std::string& argument, int64_t most_rows, ListRows list);
  const std::vector<Piece>& GradientPieces(const Operand& operand);
  // Its rows in one of the pieces, if it can use them there. Else room for them, with a call of
  // link(site, there, here, bytes) for each piece that has some.
  using Link = absl::FunctionRef<void(int site, std::byte* there, std::byte* here, int64_t bytes)>;
  std::byte* Locate(const std::vector<Piece>& pieces, int64_t row_bytes, Link link);

  RowRange rows_;
  int64_t worked_rows_;  // By all shards.

  friend class Program;
};

// As a Site, it is the call's home.
class Program : public Site {
 public:
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  // An argument that was not given is null.
  kernels::FloatsIn Floats(std::string_view argument) const;
  kernels::IndicesIn Indices(std::string_view argument) const;

  std::vector<Shard> ShardsOf(std::string_view argument);

  // Every op declares one output. Nothing is allocated for a skippable one that is not wanted.
  kernels::FloatsOut Output(DType dtype, Shape shape);
  std::optional<kernels::FloatsOut> SkippableOutput(DType dtype, Shape shape);

  // In the argument's shape and type, or in float32 if it is accumulated. Null unless it is in
  // `wrt`.
  kernels::FloatsOut Gradient(std::string_view argument);

  void* Extra(std::string name, DType dtype, Shape shape = {});

  // The caller's, or else `default_count` ones.
  kernels::FloatsIn GradOutput(int64_t default_count);

  // Bounds the kernels' scratch, which must leave each its LeastScratchBytes.
  void LimitScratch(int64_t bytes) { plan_.scratch_limit = bytes; }
  void ExplainWorkspace(CallPlan::WorkspaceCause cause) {
    plan_.workspace_cause = std::move(cause);
  }

  // Says that the one UnsummedGradient has the rows of several arguments, and that those of
  // `argument` lie between the counts in two words.
  void ShareGradient(const std::string& argument, CallPlan::GradientShare share) {
    plan_.gradient_shares[argument] = share;
  }

  // A word that starts at kNoneBad, and is read at the end of the stage.
  struct Slot {
    int64_t* word;
    size_t number;
  };
  Slot NewSlot();

  // A `first_bad` slot for a kernel that checks `argument`. If it is lowered, the call fails at the
  // end of the stage.
  int64_t* NewCheck(std::string argument, Explain explain);

  // Copies an index argument as int64, with a check of the range that `rule` gives.
  const int64_t* WidenIndices(const std::string& argument, kernels::WidenIndices rule,
                              Explain explain);

  // Each ends the stage. What follows finds the checks passed, the words read, or every site's
  // kernels ended. Without shards, a Join costs nothing.
  void AwaitChecks() { plan_.schedule.emplace_back(Stage()); }
  void AwaitCounts();
  void Join();

  // A word that has been read. It is unknown while the plan is sized.
  std::optional<int64_t> Word(size_t slot) const;

  // These join before and after. A Repeat must own what it uses.
  void Run(Stage stage);
  void Run(Repeat repeat);

 private:
  friend struct CallPlan;
  friend class Site;
  friend class Shard;

  Program(const BoundCall& call, const CallPlan::Memory* memory);

  Stage& stage() { return std::get<Stage>(plan_.schedule.back()); }
  const std::byte* AddressOf(std::string_view argument, int shard = 0) const;
  ResultSpec GradientSpec(const Operand& operand) const;
  std::byte* AddResult(ResultSpec spec);

  const BoundCall& call_;
  const CallPlan::Memory* const memory_;
  CallPlan plan_;
  std::map<std::string, kernels::FloatsOut, std::less<>> gradients_;
  std::map<std::string, std::vector<Shard::Piece>> gradient_pieces_;
  std::vector<Transfer> homeward_;
  int64_t* slots_ = nullptr;
  int64_t slot_count_ = 0;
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

// The floats that a matrix takes, if the next one is to be aligned.
inline int64_t AlignedFloats(int64_t rows, int64_t width) {
  return Aligned(ByteCount(DType::kFloat32, {{rows, width}})) / int64_t{sizeof(float)};
}

// The type of a result that follows an argument of `dtype`: no result is float64.
inline DType ResultType(DType dtype) { return dtype == DType::kFloat64 ? DType::kFloat32 : dtype; }

}  // namespace lossd::server

#endif  // LOSSD_SERVER_FRAMEWORK_PROGRAM_H_
