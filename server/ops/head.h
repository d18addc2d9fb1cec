// A linear layer whose logits never exist whole. It works through chunks of rows, which are as
// large as its workspace allows, and whose size cannot change the bits: a row's results are its
// own, and the fma chains of the other gradients are carried from chunk to chunk.

#ifndef LOSSD_SERVER_OPS_HEAD_H_
#define LOSSD_SERVER_OPS_HEAD_H_

#include <string>
#include <vector>

#include "server/framework/program.h"

namespace lossd::server {

// The arguments of one head: [...,H], [C,H], and an optional [C].
struct HeadNames {
  std::string input;
  std::string weight;
  std::string bias;
};

OptionSpec MaxWorkspaceBytes();

struct Chunk {
  int64_t first;
  int64_t rows;
  bool is_last;
};

// How the rows of a call's heads, which have the same rows and classes, are cut.
class ChunkPlan {
 public:
  ChunkPlan(const BoundCall& call, const std::vector<HeadNames>& heads);

  // Adds LIMIT_EXCEEDED if not even one row fits the workspace. The rest needs one to fit.
  void Check(const BoundCall& call, Violations& violations) const;

  const Shape& row_shape() const { return row_shape_; }
  int64_t classes() const { return classes_; }
  int64_t chunk_rows() const { return chunk_rows_; }
  bool has_many_chunks() const { return chunk_rows_ < ElementCount(row_shape_); }

  // Launches the kernels of each chunk, in what the heads leave of the workspace. A call with no
  // rows has one, empty chunk.
  void Launch(Program& program, std::function<std::vector<Kernel>(Chunk)> kernels) const;

 private:
  int64_t ChunkBytes(int64_t rows) const;
  int64_t LeastScratch(int64_t rows) const;

  std::string weight_name_;
  Shape row_shape_;
  int64_t classes_;
  std::vector<int64_t> widths_;
  int64_t limit_;
  int64_t chunk_rows_ = 0;
};

// The products of one head. It holds only addresses and sizes, so a loop may keep a copy.
class Head {
 public:
  Head(const BoundCall& call, Program& program, const HeadNames& names, const ChunkPlan& plan);

  // A chunk's logits, which their gradient is to replace if there is one.
  float* logits() const { return logits_; }
  kernels::FloatsOut grad_logits() const { return {has_gradient_ ? logits_ : nullptr}; }

  Kernel Forward(Chunk chunk) const;

  // Rows whose target is `ignore_index` add nothing to the weight's gradient, whatever they hold.
  // Null `targets` ignore none.
  void Backward(Chunk chunk, const int64_t* targets, int64_t ignore_index,
                std::vector<Kernel>& kernels) const;

 private:
  // A gradient that is summed over every row.
  struct Sum {
    bool wanted = false;
    kernels::FloatsOut out;
    float* so_far = nullptr;  // The output itself, if that is float32.
  };

  static Sum MakeSum(const BoundCall& call, Program& program, const std::string& name,
                     bool has_many_chunks);

  void AddToBias(Chunk chunk, std::vector<Kernel>& kernels) const;

  int64_t classes_;
  int64_t width_;
  kernels::FloatsIn input_;
  kernels::FloatsIn weight_;
  kernels::FloatsIn bias_;
  bool wants_input_;
  kernels::FloatsOut grad_input_;
  Sum grad_weight_;
  Sum grad_bias_;
  bool has_gradient_;
  float* logits_;
  float* kept_input_;
  const float* one_;
  float* bias_chains_;  // Of the segment of rows that a chunk ended in.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_HEAD_H_
