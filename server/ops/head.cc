#include "server/ops/head.h"

#include <algorithm>

#include "server/ops/projection.h"

namespace lossd::server {
namespace {

constexpr char kReturnOption[] = "return_normalizers";

using kernels::HeadFormula;

// What one shard works with.
struct Part {
  int site;
  RowRange blocks;
  KeptRows kept;
  kernels::MergeBlocks whole;
  kernels::Upstream upstream;
  float* summaries = nullptr;        // Of every block, for one chunk.
  float* first_summaries = nullptr;  // A mixture's first round has these,
  float* softmaxes = nullptr;        // and gives these.
  std::vector<Projection> heads;
};

using PartPtr = std::shared_ptr<const Part>;

// One pass over a chunk's blocks.
struct Pass {
  RowRange chunk;
  bool is_for_softmaxes = false;  // The first of a mixture's.
  bool follows_another = false;   // So some logits are there already.
};

kernels::HeadLoss LossOf(const Part& part, const Pass& pass) {
  kernels::HeadLoss loss = part.whole.loss;
  loss.rows = pass.chunk.count;
  if (pass.is_for_softmaxes) {
    loss.formula = HeadFormula::kKlDiv;
    return loss;
  }
  loss.targets = part.kept.Targets(pass.chunk);
  loss.places = part.kept.Places(pass.chunk);
  loss.first_place = pass.chunk.first;
  loss.softmaxes = part.softmaxes;
  return loss;
}

int64_t SummaryFloats(const Part& part, const Pass& pass, int64_t blocks) {
  return blocks * pass.chunk.count * SizesOf(LossOf(part, pass).formula).summary;
}

float* SummariesOf(const Part& part, const Pass& pass, int64_t block) {
  return From(pass.is_for_softmaxes ? part.first_summaries : part.summaries,
              SummaryFloats(part, pass, block));
}

// Gives a block kernel its logits, and adds the kernels that make those which are not kept.
template <class Args>
std::vector<Kernel> Project(const Part& part, const Pass& pass, Args& args) {
  std::vector<Kernel> kernels;
  for (size_t i = 0; i < part.heads.size(); ++i) {
    const Projection& head = part.heads[i];
    if (args.block == part.blocks.first && !pass.follows_another)
      head.PrepareForward(pass.chunk, kernels);
    if (!pass.follows_another || !head.Keeps(args.block))
      head.Forward(pass.chunk, args.block, kernels);
    args.logits[i] = head.Logits(args.block);
    args.steps[i] = head.StepsOf(pass.chunk, args.block);
  }
  return kernels;
}

Loop Summarize(const PartPtr& part, Pass pass) {
  return {part->site, part->blocks.count, [=](int64_t turn) {
            const int64_t block = part->blocks.first + turn;
            kernels::SummarizeBlock summarize = {.loss = LossOf(*part, pass),
                                                 .block = block,
                                                 .summaries = SummariesOf(*part, pass, block)};
            std::vector<Kernel> kernels = Project(*part, pass, summarize);
            kernels.emplace_back(summarize);
            return kernels;
          }};
}

void Merge(const std::vector<PartPtr>& parts, const Part& part, const Pass& pass, Stage& stage) {
  for (const PartPtr& other : parts) {
    if (other->site == part.site || other->blocks.count == 0) continue;
    const auto [first, count] = other->blocks;
    stage.transfers.push_back({other->site, SummariesOf(*other, pass, first), part.site,
                               SummariesOf(part, pass, first),
                               SummaryFloats(part, pass, count) * int64_t{sizeof(float)}});
  }
  kernels::MergeBlocks merge =
      pass.is_for_softmaxes ? kernels::MergeBlocks{.normalizers = part.softmaxes} : part.whole;
  merge.loss = LossOf(part, pass);
  merge.summaries = SummariesOf(part, pass, 0);
  stage.Launch(part.site, {merge});
}

Loop Differentiate(const PartPtr& part, Pass pass) {
  return {part->site, part->blocks.count, [=](int64_t turn) {
            kernels::BlockGradient gradient = {.loss = LossOf(*part, pass),
                                               .block = part->blocks.first + turn,
                                               .normalizers = part->whole.normalizers,
                                               .upstream = part->upstream};
            std::vector<Kernel> kernels = Project(*part, pass, gradient);
            for (size_t i = 0; i < part->heads.size(); ++i) {
              const Projection& head = part->heads[i];
              if (turn == 0) head.PrepareBackward(pass.chunk, kernels);
              gradient.wanted[i] = head.has_gradient();
              if (head.has_gradient()) gradient.shapes[i] = head.shape();
            }
            kernels.emplace_back(gradient);
            for (const Projection& head : part->heads) {
              const bool is_fresh = !pass.follows_another || !head.Keeps(gradient.block);
              head.Backward(pass.chunk, gradient.block, is_fresh, kernels);
            }
            return kernels;
          }};
}

// What is done with each chunk.
struct Course {
  std::vector<Stage> operator()(int64_t turn) const {
    const RowRange chunk = {turn * chunk_rows, std::min(chunk_rows, rows - turn * chunk_rows)};
    std::vector<Stage> stages(1);
    for (int round = 0; round < rounds; ++round) {
      const Pass pass = {chunk, round + 1 < rounds, round > 0};
      for (const PartPtr& part : parts) {
        if (part->blocks.count > 0) stages.back().loops.push_back(Summarize(part, pass));
      }
      stages.emplace_back();
      for (const PartPtr& part : parts) {
        const bool goes_on = part->blocks.count > 0 && (has_gradient || pass.is_for_softmaxes);
        if (goes_on || part->site == home) Merge(parts, *part, pass, stages.back());
      }
    }
    for (const PartPtr& part : parts) {
      if (has_gradient && part->blocks.count > 0)
        stages.back().loops.push_back(Differentiate(part, {chunk, false, rounds > 0}));
    }
    stages.emplace_back();
    for (const Projection& head : parts[home]->heads) head.Finish(chunk, stages.back());
    std::erase_if(stages, [](const Stage& stage) { return stage.loops.empty(); });
    if (stages.empty()) stages.emplace_back().Launch(home, {});
    return stages;
  }

  std::vector<PartPtr> parts;
  int home;
  int64_t rows;
  int64_t chunk_rows;
  int rounds;  // Of summaries.
  bool has_gradient;
};

// Gives a shard room for its summaries, and a copy of what its formula reads.
void Distribute(const BoundCall& call, const HeadPlan& plan, Shard& shard, Part& part) {
  if (!shard.is_home() && part.blocks.count == 0) return;
  kernels::HeadLoss& loss = part.whole.loss;
  const kernels::HeadSizes sizes = SizesOf(loss.formula);
  const int64_t rows = plan.HasSoftmaxPass() ? plan.chunk_rows() : 0;
  const int64_t summaries = ElementCount({{BlocksOf({0, plan.classes()}).count, rows}});
  part.summaries = shard.Workspace<float>(ElementCount({{summaries, sizes.summary}}));
  if (loss.formula == HeadFormula::kMixture) {
    const kernels::HeadSizes first = SizesOf(HeadFormula::kKlDiv);
    part.first_summaries = shard.Workspace<float>(ElementCount({{summaries, first.summary}}));
    part.softmaxes = shard.Workspace<float>(rows * first.normalizer);
  }
  if (shard.is_home()) return;
  part.kept = part.kept.On(shard, plan.HasLabels());
  if (call.Has("weight")) loss.class_weights = shard.Receive(loss.class_weights, plan.classes());
  float* const at_home = part.whole.normalizers;
  part.whole = {.loss = loss};
  if (call.wrt.empty()) return;
  const int64_t normalizers = plan.rows() * sizes.normalizer;
  part.whole.normalizers = plan.HasSoftmaxPass() ? shard.Workspace<float>(normalizers)
                                                 : shard.Receive(at_home, normalizers);
  part.upstream.values =
      shard.Receive(part.upstream.values, part.upstream.per_loss ? plan.rows() * sizes.values : 1);
}

float* NormalizersAtHome(const BoundCall& call, Program& program, const HeadPlan& plan,
                         int floats) {
  // Without a softmax pass, nothing writes to them.
  if (!plan.HasSoftmaxPass())
    return static_cast<float*>(const_cast<void*>(program.Floats(kNormalizers).data));
  Shape shape = plan.row_shape();
  shape.push_back(floats);
  if (!call.options.Flag(kReturnOption)) return program.Workspace<float>(ElementCount(shape));
  return static_cast<float*>(program.Extra(kNormalizers, DType::kFloat32, shape));
}

// No merge writes those of the rows that are ignored.
void ClearResults(Program& program, const kernels::MergeBlocks& whole, int64_t rows) {
  const kernels::HeadSizes sizes = SizesOf(whole.loss.formula);
  program.Zero(whole.losses, DType::kFloat32, rows * sizes.values);
  program.Zero(whole.normalizers, DType::kFloat32, rows * sizes.normalizer);
  if (whole.predictions != nullptr)
    program.Launch(kernels::Fill{whole.predictions, rows, sizeof(int64_t), ~uint64_t{0}});
}

}  // namespace

ArgumentSpec NormalizersArgument() { return Float(kNormalizers, "...,N").Optional(); }

OptionSpec ReturnNormalizers() {
  return Flag(kReturnOption,
              "Adds the extra `normalizers`. A later call with the same arguments and "
              "`gradients_only` may take them, which spares it a pass over the weight.");
}

void EmitHeads(const BoundCall& call, Program& program, const HeadPlan& plan, const KeptRows& kept,
               kernels::MergeBlocks whole, kernels::Upstream upstream) {
  whole.loss.formula = plan.work().formula.value_or(HeadFormula());
  whole.loss.classes = plan.classes();
  whole.normalizers =
      NormalizersAtHome(call, program, plan, SizesOf(whole.loss.formula).normalizer);
  if (kept.skips() && plan.HasSoftmaxPass()) ClearResults(program, whole, plan.rows());
  plan.Limit(program);
  program.Join();

  std::vector<Shard> shards = program.ShardsOf(kLeadWeight);
  std::vector<InputGradient> input_gradients;
  input_gradients.reserve(plan.heads().size());
  for (const Head& head : plan.heads())
    input_gradients.emplace_back(call, program, shards, head, plan, kept);
  const int rounds = whole.loss.formula == HeadFormula::kMixture ? 2 : 1;
  Course course = {.home = program.index(),
                   .rows = kept.count(),
                   .chunk_rows = plan.RowsOfEachChunk(kept.count()),
                   .rounds = plan.HasSoftmaxPass() ? rounds : 0,
                   .has_gradient = !call.wrt.empty()};
  for (Shard& shard : shards) {
    Part part = {shard.index(), BlocksOf(shard.rows()), kept, whole, upstream};
    Distribute(call, plan, shard, part);
    for (size_t i = 0; i < plan.heads().size(); ++i)
      part.heads.emplace_back(call, program, shard, plan.heads()[i], plan, part.kept,
                              input_gradients[i]);
    course.parts.push_back(std::make_shared<Part>(std::move(part)));
  }
  // With no rows, an empty chunk writes the gradients' zeros.
  program.Run(Repeat{plan.Chunks(kept.count()), std::move(course)});
}

}  // namespace lossd::server
