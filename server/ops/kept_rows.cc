#include "server/ops/kept_rows.h"

#include <algorithm>

#include "kernels/math/lane.h"

namespace lossd::server {

using kernels::kSegment;

KeptRows::KeptRows(Program& program, const int64_t* targets, int64_t all, int64_t ignore_index)
    : all_(all), count_(all), may_skip_(true), targets_(targets) {
  const int64_t segments = kernels::CeilDiv(all, kSegment);
  const kernels::ListKept list = {
      .counted = {targets, all, ignore_index, program.Workspace<int64_t>(segments)},
      .targets = program.Workspace<int64_t>(all),
      .places = program.Workspace<int64_t>(all)};
  program.Launch(list.counted);
  const size_t slot = program.Read(list.counted.counts, segments);
  program.AwaitCounts();
  if (segments == 0 || !program.Word(slot)) return;
  segment_ends_ = std::make_shared<std::vector<int64_t>>();
  count_ = 0;
  for (int64_t i = 0; i < segments; ++i)
    segment_ends_->push_back(count_ += program.Word(slot + i).value_or(0));
  if (!skips()) return;
  program.Launch(list);
  targets_ = list.targets;
  places_ = list.places;
}

KeptRows KeptRows::On(Shard& shard, bool with_targets) const {
  KeptRows own = *this;
  if (with_targets) own.targets_ = shard.Receive(targets_, count_, all_);
  if (may_skip_) own.places_ = shard.Receive(places_, skips() ? count_ : 0, all_);
  return own;
}

RowRange KeptRows::SegmentOf(int64_t row) const {
  if (!skips() || count_ == 0) {
    const int64_t first = row / kSegment * kSegment;
    return {first, std::min<int64_t>(kSegment, count_ - first)};
  }
  const auto end = std::ranges::upper_bound(*segment_ends_, row);
  const int64_t first = end == segment_ends_->begin() ? 0 : *std::prev(end);
  return {first, *end - first};
}

}  // namespace lossd::server
