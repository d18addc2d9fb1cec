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
using kernels::HeadFormula;
using kernels::kBlock;
using kernels::kExactSegment;

constexpr char kLimitOption[] = "max_workspace_bytes";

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
  return Integer(kLimitOption, Value(),
                 "The most memory on each device for logits and for the kernels' own use. Left "
                 "out, it follows the free memory. It never changes the bits.");
}

HeadPlan::HeadPlan(const BoundCall& call, HeadWork work)
    : call_(call), work_(std::move(work)), row_shape_(call[heads()[0].input].shape) {
  row_shape_.pop_back();
  const std::vector<RowRange> cut = call.Cut(kLeadWeight);
  partials_ = BlockSum::MostPartials(cut);
  limit_ = call.options.Has(kLimitOption) ? call.options.Integer(kLimitOption) : DefaultLimit();
  int64_t worth_keeping = 1;
  for (const RowRange& shard : cut) {
    if (HasSoftmaxPass() && (!call.wrt.empty() || work_.formula == HeadFormula::kMixture))
      worth_keeping = std::max(worth_keeping, BlocksOf(shard).count);
  }
  chunk_rows_ = ChooseRows(worth_keeping);
  if (chunk_rows_ == 0) return;
  slots_ = std::max<int64_t>(
      1, Largest(worth_keeping, [&](int64_t slots) { return Fits(chunk_rows_, slots); }));
}

bool HeadPlan::HasLabels() const {
  return work_.formula == HeadFormula::kCrossEntropy || work_.formula == HeadFormula::kLogProbs;
}

int64_t HeadPlan::Chunks(int64_t rows) const {
  return std::max<int64_t>(CeilDiv(rows, chunk_rows_), 1);
}

int64_t HeadPlan::RowsOfEachChunk(int64_t rows) const {
  return RoundsSegmentsOfRows() ? chunk_rows_ : CeilDiv(rows, Chunks(rows));
}

bool HeadPlan::RoundsSegmentsOfRows() const {
  return SlicesOf(call_) > 0 && std::ranges::any_of(heads(), [&](const Head& head) {
           return call_.WantsGradient(head.weight);
         });
}

int64_t HeadPlan::LeastRows() const {
  return RoundsSegmentsOfRows() ? std::clamp<int64_t>(rows(), 1, kExactSegment) : 1;
}

int64_t HeadPlan::LeastLimit() const {
  return ChunkBytes(LeastRows(), 1) + LeastScratch(LeastRows());
}

// Admission may raise or lower it. Whole segments of rows need more room to keep their logits.
int64_t HeadPlan::DefaultLimit() const {
  if (!RoundsSegmentsOfRows()) return int64_t{256} << 20;
  return std::clamp(LeastLimit() + LeastLimit() / 4, int64_t{1} << 30, int64_t{8} << 30);
}

// 0 if none fit.
int64_t HeadPlan::ChooseRows(int64_t worth_keeping) const {
  const bool is_exact = SlicesOf(call_) > 0;
  const int64_t all = std::max<int64_t>(rows(), 1);
  // A carried chain is at most a segment long. Exact products round the weight for each chunk.
  const int64_t longest = std::min<int64_t>(all, is_exact ? 2 * kExactSegment : kernels::kSegment);
  if (RoundsSegmentsOfRows()) {
    if (Fits(longest, worth_keeping)) return longest;
    return Fits(LeastRows(), 1) ? LeastRows() : 0;
  }
  // With fewer rows at a time, reading the weight costs more than computing the logits again.
  const int64_t least_worth_keeping = is_exact ? 768 : 192;
  int64_t most = Largest(longest, [&](int64_t rows) { return Fits(rows, worth_keeping); });
  if (most < std::min(longest, least_worth_keeping))
    most = Largest(longest, [&](int64_t rows) { return Fits(rows, 1); });
  return most == 0 ? 0
                   : CeilDiv(all, CeilDiv(all, most));  // Of equal size, so that none is a sliver.
}

// An eighth of the limit is left for the scratch of many threads, unless the least chunk needs it.
bool HeadPlan::Fits(int64_t rows, int64_t slots) const {
  const int64_t spare = rows > LeastRows() || slots > 1 ? limit_ / 8 : 0;
  return ChunkBytes(rows, slots) + std::max(LeastScratch(rows), spare) <= limit_;
}

std::optional<ExactProjection::Needs> HeadPlan::ExactNeeds(const Head& head, int64_t rows,
                                                           int64_t slots) const {
  if (SlicesOf(call_) == 0) return std::nullopt;
  // A GPU's block of threads has room for the steps of two heads, but for only one bias.
  const bool has_second_bias =
      head.bias != heads()[0].bias && call_.Has(head.bias) && call_.Has(heads()[0].bias);
  return ExactProjection::Needs{.slices = SlicesOf(call_),
                                .rows = rows,
                                .classes = std::min<int64_t>(classes(), kBlock),
                                .width = call_[head.weight].shape[1],
                                .slots = slots,
                                .has_labels = HasLabels(),
                                .may_defer = work_.formula && !head.IsShaped() && !has_second_bias,
                                .wants_input = call_.WantsGradient(head.input),
                                .wants_weight = call_.WantsGradient(head.weight),
                                .weight_type = call_[head.weight].dtype};
}

int64_t HeadPlan::SummaryBytes(int64_t rows) const {
  if (!work_.formula) return 0;
  const int64_t blocks = CeilDiv(classes(), kBlock);
  const int64_t own = FloatBytes(1, blocks * rows, SizesOf(*work_.formula).summary);
  if (work_.formula != HeadFormula::kMixture) return own;
  const kernels::HeadSizes first = SizesOf(HeadFormula::kKlDiv);
  return own + FloatBytes(1, blocks * rows, first.summary) + FloatBytes(1, rows, first.normalizer);
}

int64_t HeadPlan::ChunkBytes(int64_t rows, int64_t slots) const {
  const int64_t block = std::min<int64_t>(classes(), kBlock);
  int64_t bytes = SummaryBytes(rows) + Aligned(ElementCount({{rows, work_.row_bytes}}));
  for (const Head& head : heads()) {
    const auto exact = ExactNeeds(head, rows, slots);
    if (exact) bytes += ExactProjection::WorkspaceBytes(*exact);
    const int64_t width = call_[head.weight].shape[1];
    const int64_t prepared = PreparesInput(head) ? 1 : 0;
    const int64_t inputs = prepared + (call_.WantsGradient(head.input) ? prepared + partials_ : 0);
    bytes += FloatBytes(slots, rows, block) + FloatBytes(inputs, rows, width);
    if (head.normalizes)
      bytes += FloatBytes(call_.WantsGradient(head.weight) ? 2 : 1, block, width);
    if (head.margin) bytes += FloatBytes(1, rows, 1);
  }
  return bytes;
}

// For outputs of 16 bits, which need the most.
int64_t HeadPlan::LeastScratch(int64_t rows) const {
  const int64_t block = std::min<int64_t>(classes(), kBlock);
  int64_t most = 0;
  for (const Head& head : heads()) {
    if (const auto exact = ExactNeeds(head, rows, 1))
      most = std::max(most, ExactProjection::LeastScratch(*exact));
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
  const int floats = work_.formula ? SizesOf(*work_.formula).normalizer : 0;
  if (call_.Has(kNormalizers) && call_[kNormalizers].shape.back() != floats) {
    violations.push_back({.reason = reason::kShapeMismatch,
                          .arguments = {kNormalizers},
                          .message = absl::StrCat(Quote(kNormalizers), " has the shape ",
                                                  FormatShape(call_[kNormalizers].shape),
                                                  ", but its last axis must be ", floats, "."),
                          .fix = "pass the extra of a forward call with the same options."});
  }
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
  const std::string weight = kLeadWeight;
  const int64_t needed = LeastLimit();
  const std::string least_rows =
      LeastRows() == 1 ? "one row"
                       : absl::StrCat("a chunk of ", LeastRows(),
                                      " rows, which this 'precision' rounds together,");
  violations.push_back(
      {.reason = reason::kLimitExceeded,
       .arguments = {kLimitOption, weight},
       .message = absl::StrCat(least_rows, " through ", Quote(weight), " of shape ",
                               FormatShape(call_[weight].shape), " needs ", FormatBytes(needed),
                               " of workspace, but ", Quote(kLimitOption), " is ", limit_, "."),
       .expected = absl::StrCat("at least ", needed),
       .actual = absl::StrCat(limit_),
       .fix = absl::StrCat("raise ", Quote(kLimitOption), " to at least ", needed, ".")});
}

void HeadPlan::Limit(Program& program) const {
  const int64_t bytes = ChunkBytes(chunk_rows_, slots_);
  program.LimitScratch(limit_ - bytes);
  const bool is_least_segment = LeastRows() > 1 && chunk_rows_ == LeastRows() && slots_ == 1;
  program.ExplainWorkspace({kLimitOption, bytes,
                            is_least_segment
                                ? absl::StrCat("send fewer than ", LeastRows(),
                                               " rows at once, or use the 'precision' \"highest\"")
                                : "lower " + Quote(kLimitOption)});
}

}  // namespace lossd::server
