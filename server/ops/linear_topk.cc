// Each shard keeps its own k largest for a chunk of rows, and home sorts out those of all.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/ops/projection.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

constexpr int64_t kKeyBytes = sizeof(uint64_t);
constexpr int64_t kMostClasses = int64_t{1} << 32;

struct Part {
  int site;
  RowRange classes;
  Projection head;
  uint64_t* heaps;  // At home, its own come first, and then those of the other parts.
};

// What is done with each chunk.
struct Course {
  std::vector<Stage> operator()(int64_t turn) const {
    const RowRange chunk = {turn * chunk_rows, std::min(chunk_rows, rows - turn * chunk_rows)};
    const int64_t keys = chunk.count * k;
    std::vector<Stage> stages(2);
    kernels::SortLargest sort = {.heaps = parts[home]->heaps,
                                 .rows = chunk.count,
                                 .k = k,
                                 .values = From(values, chunk.first * k),
                                 .classes = From(classes, chunk.first * k)};
    for (const auto& part : parts) {
      if (part->site != home && part->classes.count == 0) continue;
      stages[0].Launch(part->site, {kernels::Fill{part->heaps, keys, kKeyBytes, 0}});
      stages[0].loops.push_back(Search(part, chunk));
      if (part->site == home) continue;
      stages[1].transfers.push_back(
          {part->site, part->heaps, home, From(sort.heaps, sort.parts++ * keys), keys * kKeyBytes});
    }
    stages[1].Launch(home, {sort});
    return stages;
  }

  Loop Search(const std::shared_ptr<const Part>& part, RowRange chunk) const {
    const RowRange blocks = BlocksOf(part->classes);
    return {part->site, blocks.count, [=, kept = k](int64_t turn) {
              const int64_t block = blocks.first + turn;
              std::vector<Kernel> kernels;
              if (turn == 0) part->head.PrepareForward(chunk, kernels);
              part->head.Forward(chunk, block, kernels);
              kernels.emplace_back(
                  kernels::KeepLargest{.logits = part->head.Logits(block),
                                       .rows = chunk.count,
                                       .classes = RowsOfBlock(part->classes, block).count,
                                       .first_class = block * kernels::kBlock,
                                       .k = kept,
                                       .heaps = part->heaps});
              return kernels;
            }};
  }

  std::vector<std::shared_ptr<const Part>> parts;
  int home;
  int64_t rows;
  int64_t chunk_rows;
  int64_t k;
  float* values;
  int64_t* classes;
};

HeadPlan PlanOf(const BoundCall& call) {
  const int64_t parts = std::ssize(call.Cut("linear_weight"));
  return {call,
          {.heads = {HeadOf(call)}, .row_bytes = parts * call.options.Integer("k") * kKeyBytes}};
}

void Check(const BoundCall& call, Violations& violations) {
  const int64_t classes = call["linear_weight"].shape[0];
  const int64_t k = call.options.Integer("k");
  if (classes > kMostClasses) {
    violations.push_back({.reason = reason::kLimitExceeded,
                          .arguments = {"linear_weight"},
                          .message = absl::StrCat("'linear_weight' has ", classes,
                                                  " rows, but may have ", kMostClasses, " here."),
                          .fix = "search parts of it in calls of their own."});
  } else if (k < 0 || k > classes) {
    violations.push_back(BadOption(
        "k", absl::StrCat(k), absl::StrCat("from 0 to the ", classes, " rows of 'linear_weight'"),
        "ask for no more than there are classes."));
  } else {
    PlanOf(call).Check(violations);
  }
}

void Emit(const BoundCall& call, Program& program) {
  const HeadPlan plan = PlanOf(call);
  const int64_t k = call.options.Integer("k");
  Shape shape = plan.row_shape();
  shape.push_back(k);
  Course course = {
      .home = program.index(),
      .rows = plan.rows(),
      .chunk_rows = plan.chunk_rows(),
      .k = k,
      .values = static_cast<float*>(program.Output(DType::kFloat32, shape).data),
      .classes = static_cast<int64_t*>(program.Extra("classes", DType::kInt64, shape))};
  plan.Limit(program);
  if (k == 0) return;
  program.Join();
  std::vector<Shard> shards = program.ShardsOf("linear_weight");
  for (Shard& shard : shards) {
    const int64_t heaps = (shard.is_home() ? std::ssize(shards) : 1) * plan.chunk_rows();
    course.parts.push_back(std::make_shared<Part>(
        shard.index(), shard.rows(),
        Projection(call, program, shard, plan.heads()[0], plan, KeptRows(plan.rows()), {}),
        shard.Workspace<uint64_t>(heaps * k)));
  }
  program.Run(Repeat{plan.Chunks(plan.rows()), std::move(course)});
}

}  // namespace

Op LinearTopkOp() {
  return {
      .name = "linear_topk",
      .summary =
          "The `k` largest of each row's logits, which never exist whole. The lower class wins a "
          "tie, and a NaN is larger than any number.",
      .forms = {{Float("input", "...,H"), Float("linear_weight", "C,H").Shardable(),
                 Float("linear_bias", "C").Optional().Shardable()}},
      .options = {Integer("k", 1, "How many, from 0 to the number of classes."), Normalize(),
                  LogitScale(), Softcap(), PrecisionOption(), MaxWorkspaceBytes()},
      .returns = "float32 [...,k], in descending order. Extra: their `classes`, int64 [...,k].",
      .advise = AdviseOnHead,
      .check = Check,
      .emit = Emit,
  };
}

}  // namespace lossd::server
