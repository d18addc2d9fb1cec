#include "server/ops/block_sum.h"

#include <algorithm>
#include <bit>

#include "kernels/math/lane.h"

namespace lossd::server {
namespace {

using kernels::kBlock;

// The largest whole subtrees that make up a run of blocks.
std::vector<RowRange> Subtrees(RowRange blocks) {
  std::vector<RowRange> subtrees;
  for (int64_t first = blocks.first; first < blocks.end(); first = subtrees.back().end()) {
    auto size = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(blocks.end() - first)));
    while (first % size != 0) size /= 2;
    subtrees.push_back({first, size});
  }
  return subtrees;
}

// Each subtree is built on top of the roots before it, with a partial for each of its levels.
int64_t StackDepth(RowRange blocks) {
  int64_t depth = 0;
  int64_t roots = 0;
  for (const RowRange& subtree : Subtrees(blocks))
    depth =
        std::max<int64_t>(depth, roots++ + std::bit_width(static_cast<uint64_t>(subtree.count)));
  return depth;
}

}  // namespace

RowRange BlocksOf(RowRange rows) {
  return {rows.first / kBlock, kernels::CeilDiv(rows.count, kBlock)};
}

RowRange RowsOfBlock(RowRange rows, int64_t block) {
  const int64_t first = block * kBlock - rows.first;
  return {first, std::min<int64_t>(kBlock, rows.count - first)};
}

int64_t BlockSum::MostPartials(const std::vector<RowRange>& cut) {
  int64_t roots = 0;
  int64_t most_beyond_roots = 0;
  for (const RowRange& rows : cut) {
    const int64_t own = std::ssize(Subtrees(BlocksOf(rows)));
    roots += own;
    most_beyond_roots = std::max(most_beyond_roots, StackDepth(BlocksOf(rows)) - own);
  }
  return roots + most_beyond_roots;
}

BlockSum::BlockSum(std::vector<Shard>& shards, int64_t most_rows, int64_t width,
                   kernels::FloatsOut out)
    : home_(std::ranges::find_if(shards, &Site::is_home)->index()),
      width_(width),
      partial_floats_(AlignedFloats(most_rows, width)),
      out_(out) {
  for (const Shard& shard : shards) {
    parts_.push_back({BlocksOf(shard.rows())});
    blocks_ += parts_.back().blocks.count;
  }
  if (IsLoneBlockAtHome()) return;
  for (Shard& shard : shards) {
    Part& part = parts_[shard.index()];
    const int64_t roots = std::ssize(Subtrees(part.blocks));
    part.partials = shard.Workspace<float>(StackDepth(part.blocks) * partial_floats_);
    part.at_home =
        shard.is_home() ? part.partials : shards[home_].Workspace<float>(roots * partial_floats_);
  }
}

float* BlockSum::At(float* partials, size_t place) const {
  return From(partials, static_cast<int64_t>(place) * partial_floats_);
}

Kernel BlockSum::Sum(float* left, const float* right, int64_t rows) const {
  return kernels::AddRows{.in = right, .count = rows, .width = width_, .out = left};
}

BlockSum::Place BlockSum::PlaceOf(int site, int64_t block, RowRange rows) const {
  if (IsLoneBlockAtHome()) return {.out = From(out_, rows.first * width_)};
  const Part& part = parts_[site];
  const auto roots_before = [&](int64_t end) {
    return Subtrees({part.blocks.first, end - part.blocks.first}).size();
  };
  const size_t root = roots_before(block + 1) - 1;
  float* const out = At(part.partials, root);
  return {{out, static_cast<int>(roots_before(block) - root), width_, partial_floats_}, {out}};
}

void BlockSum::Add(int site, int64_t block, kernels::Product partial, RowRange rows,
                   std::vector<Kernel>& kernels) const {
  const auto [earlier, out] = PlaceOf(site, block, rows);
  partial.out = From(out, earlier.count * partial_floats_);
  kernels.emplace_back(partial);
  auto* const root = static_cast<float*>(out.data);
  for (size_t top = earlier.count; top > 0; --top)
    kernels.push_back(Sum(At(root, top - 1), At(root, top), rows.count));
}

void BlockSum::Finish(RowRange rows, Stage& stage) const {
  if (IsLoneBlockAtHome()) return;
  const kernels::FloatsOut out = From(out_, rows.first * width_);
  const int64_t count = rows.count * width_;
  if (blocks_ == 0)
    return stage.Launch(home_, {kernels::Fill{out.data, count, ElementSize(out.type), 0}});

  std::vector<Kernel> kernels;
  std::vector<float*> stack;
  const auto sum_down_to = [&](size_t roots) {
    for (; stack.size() > roots; stack.pop_back())
      kernels.push_back(Sum(stack[stack.size() - 2], stack.back(), rows.count));
  };
  for (int site = 0; site < std::ssize(parts_); ++site) {
    const Part& part = parts_[site];
    const std::vector<RowRange> subtrees = Subtrees(part.blocks);
    for (size_t root = 0; root < subtrees.size(); ++root) {
      stack.push_back(At(part.at_home, root));
      if (site != home_)
        stage.transfers.push_back(
            {site, At(part.partials, root), home_, stack.back(), count * int64_t{sizeof(float)}});
      sum_down_to(Subtrees({0, subtrees[root].end()}).size());
    }
  }
  sum_down_to(1);
  kernels.emplace_back(kernels::CopyRows{.in = {stack[0]},
                                         .in_stride = width_,
                                         .rows = rows.count,
                                         .width = width_,
                                         .out = out,
                                         .out_stride = width_});
  stage.Launch(home_, std::move(kernels));
}

}  // namespace lossd::server
