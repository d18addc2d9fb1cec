#include "server/ops/head_plan.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "kernels/math/lane.h"
#include "server/ops/block_sum.h"

namespace lossd::server {
namespace {

using kernels::CeilDiv;
using kernels::kBlock;

constexpr char kLimitOption[] = "max_workspace_bytes";

// With fewer rows at a time, reading the weight costs more than computing the logits again.
constexpr int64_t kLeastRowsWorthKeeping = 192;

int64_t FloatBytes(int64_t count, int64_t rows, int64_t width) {
  return ByteCount(DType::kFloat32, {{count, AlignedFloats(rows, width)}});
}

// The largest of 1 to `most` that fits, or 0.
int64_t Largest(int64_t most, absl::FunctionRef<bool(int64_t)> fits) {
  if (fits(most)) return most;
  const auto counts = std::views::iota(int64_t{1}, most);
  return static_cast<int64_t>(std::ranges::partition_point(counts, fits) - counts.begin());
}

}  // namespace

OptionSpec MaxWorkspaceBytes() {
  return Integer(kLimitOption, int64_t{256} << 20,
                 "The most memory on each device for logits and for the kernels' own use. Left "
                 "out, it follows the free memory. It never changes the bits.");
}

HeadPlan::HeadPlan(const BoundCall& call, kernels::HeadFormula formula,
                   std::vector<HeadNames> heads)
    : call_(call),
      formula_(formula),
      heads_(std::move(heads)),
      limit_(call.options.Integer(kLimitOption)),
      row_shape_(call[heads_[0].input].shape) {
  row_shape_.pop_back();
  const std::vector<RowRange> cut = call.Cut(heads_[0].weight);
  partials_ = BlockSum::MostPartials(cut);
  int64_t worth_keeping = 1;
  for (const RowRange& shard : cut) {
    if (HasSoftmaxPass() && !call.wrt.empty())
      worth_keeping = std::max(worth_keeping, BlocksOf(shard).count);
  }
  // A carried chain is at most a segment long.
  const int64_t all = std::max<int64_t>(rows(), 1);
  const int64_t longest = std::min<int64_t>(all, kernels::kSegment);
  int64_t most = Largest(longest, [&](int64_t rows) { return Fits(rows, worth_keeping); });
  if (most < std::min(longest, kLeastRowsWorthKeeping))
    most = Largest(longest, [&](int64_t rows) { return Fits(rows, 1); });
  if (most == 0) return;
  chunk_rows_ = CeilDiv(all, CeilDiv(all, most));  // Of equal size, so that none is a sliver.
  slots_ = std::max<int64_t>(
      1, Largest(worth_keeping, [&](int64_t slots) { return Fits(chunk_rows_, slots); }));
}

// An eighth of the limit is left for the scratch of many threads, unless one row needs it.
bool HeadPlan::Fits(int64_t rows, int64_t slots) const {
  return ChunkBytes(rows, slots) + std::max(LeastScratch(rows), rows > 1 ? limit_ / 8 : 0) <=
         limit_;
}

int64_t HeadPlan::ChunkBytes(int64_t rows, int64_t slots) const {
  int64_t bytes = FloatBytes(1, CeilDiv(classes(), kBlock) * rows, SummaryFloats(formula_));
  for (const HeadNames& head : heads_) {
    const int64_t copies = (call_.WantsGradient(head.input) ? partials_ : 0) +
                           (call_.WantsGradient(head.weight) ? 1 : 0);
    bytes += FloatBytes(slots, rows, std::min<int64_t>(classes(), kBlock)) +
             FloatBytes(copies, rows, call_[head.weight].shape[1]);
  }
  return bytes;
}

// For outputs of 16 bits, which need the most.
int64_t HeadPlan::LeastScratch(int64_t rows) const {
  const int64_t block = std::min<int64_t>(classes(), kBlock);
  int64_t most = 0;
  for (const HeadNames& head : heads_) {
    const int64_t width = call_[head.weight].shape[1];
    for (const auto [down, across, depth] :
         {std::array{rows, block, width}, std::array{rows, width, block},
          std::array{block, width, rows}, std::array{int64_t{1}, block, rows}}) {
      const kernels::Product product = {
          .rows = down, .columns = across, .depth = depth, .out = {.type = DType::kBfloat16}};
      most = std::max(most, LeastScratchBytes(product));
    }
  }
  return most;
}

void HeadPlan::Check(Violations& violations) const {
  if (call_.Has(kNormalizers) && call_[kNormalizers].dtype != DType::kFloat32) {
    const std::string actual(DTypeName(call_[kNormalizers].dtype));
    violations.push_back(
        {.reason = reason::kDTypeMismatch,
         .arguments = {kNormalizers},
         .message = absl::StrCat(Quote(kNormalizers), " is ", actual, ", but must be float32."),
         .expected = "float32",
         .actual = actual,
         .fix = "pass the forward call's extra as it came."});
  }
  if (chunk_rows_ > 0) return;
  const std::string& weight = heads_[0].weight;
  const int64_t needed = ChunkBytes(1, 1) + LeastScratch(1);
  violations.push_back(
      {.reason = reason::kLimitExceeded,
       .arguments = {kLimitOption, weight},
       .message = absl::StrCat("one row through ", Quote(weight), " of shape ",
                               FormatShape(call_[weight].shape), " needs ", FormatBytes(needed),
                               " of workspace, but ", Quote(kLimitOption), " is ", limit_, "."),
       .expected = absl::StrCat("at least ", needed),
       .actual = absl::StrCat(limit_),
       .fix = absl::StrCat("raise ", Quote(kLimitOption), " to at least ", needed, ".")});
}

void HeadPlan::Limit(Program& program) const {
  const int64_t bytes = ChunkBytes(chunk_rows_, slots_);
  program.LimitScratch(limit_ - bytes);
  program.ExplainWorkspace({kLimitOption, bytes, "lower " + Quote(kLimitOption)});
}

}  // namespace lossd::server
