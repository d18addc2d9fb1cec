#include "server/ops/head.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/math/lane.h"
#include "server/ops/projection.h"

namespace lossd::server {
namespace {

constexpr char kReturnOption[] = "return_normalizers";

// What one shard works with.
struct Part {
  int site;
  RowRange blocks;
  kernels::MergeBlocks whole;
  kernels::Upstream upstream;
  float* summaries;  // Of every block, for one chunk.
  std::vector<Projection> heads;
};

using PartPtr = std::shared_ptr<const Part>;

kernels::HeadLoss LossOf(const Part& part, RowRange chunk) {
  kernels::HeadLoss loss = part.whole.loss;
  loss.rows = chunk.count;
  loss.targets = From(loss.targets, chunk.first);
  return loss;
}

int64_t SummariesOf(const Part& part, RowRange chunk, int64_t blocks) {
  return blocks * chunk.count * SummaryFloats(part.whole.loss.formula);
}

float* NormalizersOf(const Part& part, RowRange chunk) {
  return From(part.whole.normalizers, chunk.first * NormalizerFloats(part.whole.loss.formula));
}

Loop Summarize(const PartPtr& part, RowRange chunk) {
  return {part->site, part->blocks.count, [=](int64_t turn) {
            const int64_t block = part->blocks.first + turn;
            kernels::SummarizeBlock summarize = {
                .loss = LossOf(*part, chunk),
                .block = block,
                .summaries = From(part->summaries, SummariesOf(*part, chunk, block))};
            std::vector<Kernel> kernels;
            for (size_t i = 0; i < part->heads.size(); ++i) {
              const Projection& head = part->heads[i];
              if (turn == 0) head.PrepareForward(chunk, kernels);
              head.Forward(chunk, block, kernels);
              summarize.logits[i] = head.Logits(block);
              summarize.steps[i] = head.StepsOf(chunk, block);
            }
            kernels.emplace_back(summarize);
            return kernels;
          }};
}

void Merge(const std::vector<PartPtr>& parts, const Part& part, RowRange chunk, Stage& stage) {
  for (const PartPtr& other : parts) {
    if (other->site == part.site) continue;
    const int64_t first = SummariesOf(part, chunk, other->blocks.first);
    stage.transfers.push_back(
        {other->site, From(other->summaries, first), part.site, From(part.summaries, first),
         SummariesOf(part, chunk, other->blocks.count) * int64_t{sizeof(float)}});
  }
  stage.Launch(part.site,
               {kernels::MergeBlocks{.loss = LossOf(part, chunk),
                                     .summaries = part.summaries,
                                     .normalizers = NormalizersOf(part, chunk),
                                     .losses = From(part.whole.losses, chunk.first),
                                     .predictions = From(part.whole.predictions, chunk.first),
                                     .correct = part.whole.correct}});
}

Loop Differentiate(const PartPtr& part, RowRange chunk, bool follows_summaries) {
  return {part->site, part->blocks.count, [=](int64_t turn) {
            kernels::BlockGradient gradient = {.loss = LossOf(*part, chunk),
                                               .block = part->blocks.first + turn,
                                               .normalizers = NormalizersOf(*part, chunk),
                                               .upstream = From(part->upstream, chunk.first)};
            std::vector<Kernel> kernels;
            for (size_t i = 0; i < part->heads.size(); ++i) {
              const Projection& head = part->heads[i];
              if (turn == 0 && !follows_summaries) head.PrepareForward(chunk, kernels);
              if (turn == 0) head.PrepareBackward(chunk, gradient.loss, kernels);
              if (!follows_summaries || !head.Keeps(gradient.block))
                head.Forward(chunk, gradient.block, kernels);
              gradient.steps[i] = head.StepsOf(chunk, gradient.block);
              gradient.logits[i] = head.Logits(gradient.block);
              gradient.wanted[i] = head.has_gradient();
            }
            kernels.emplace_back(gradient);
            for (const Projection& head : part->heads)
              head.Backward(chunk, gradient.block, gradient.loss, kernels);
            return kernels;
          }};
}

// A shard's copy of what its formula reads.
Part Distribute(const BoundCall& call, const HeadPlan& plan, const HeadInputs& inputs,
                Shard& shard) {
  Part part = {shard.index(), BlocksOf(shard.rows()), inputs.whole, inputs.upstream};
  if (!shard.is_home() && part.blocks.count == 0) return part;
  const int64_t summaries =
      plan.HasSoftmaxPass() ? plan.chunk_rows() * SummaryFloats(plan.formula()) : 0;
  part.summaries =
      shard.Workspace<float>(ElementCount({{BlocksOf({0, plan.classes()}).count, summaries}}));
  if (shard.is_home()) return part;
  kernels::HeadLoss loss = inputs.whole.loss;
  if (inputs.has_targets) loss.targets = shard.Receive(loss.targets, plan.rows());
  if (inputs.has_class_weights)
    loss.class_weights = shard.Receive(loss.class_weights, plan.classes());
  part.whole = {.loss = loss};
  if (call.wrt.empty()) return part;
  const int64_t normalizers = plan.rows() * NormalizerFloats(plan.formula());
  part.whole.normalizers = plan.HasSoftmaxPass()
                               ? shard.Workspace<float>(normalizers)
                               : shard.Receive(inputs.whole.normalizers, normalizers);
  part.upstream.values =
      shard.Receive(part.upstream.values, part.upstream.per_loss ? plan.rows() : 1);
  return part;
}

float* NormalizersAtHome(const BoundCall& call, Program& program, const HeadPlan& plan) {
  // Without a softmax pass, nothing writes to them.
  if (!plan.HasSoftmaxPass())
    return static_cast<float*>(const_cast<void*>(program.Floats(kNormalizers).data));
  Shape shape = plan.row_shape();
  shape.push_back(NormalizerFloats(plan.formula()));
  if (!call.options.Flag(kReturnOption)) return program.Workspace<float>(ElementCount(shape));
  return static_cast<float*>(program.Extra(kNormalizers, DType::kFloat32, shape));
}

}  // namespace

ArgumentSpec NormalizersArgument(kernels::HeadFormula formula) {
  return Float(kNormalizers, absl::StrCat("...,", NormalizerFloats(formula))).Optional();
}

OptionSpec ReturnNormalizers() {
  return Flag(kReturnOption,
              "Adds the extra `normalizers`. A later call with the same arguments and "
              "`gradients_only` may take them, which spares it a pass over the weight.");
}

void EmitHeads(const BoundCall& call, Program& program, const HeadPlan& plan, HeadInputs inputs) {
  inputs.whole.loss.formula = plan.formula();
  inputs.whole.loss.classes = plan.classes();
  inputs.whole.normalizers = NormalizersAtHome(call, program, plan);
  plan.Limit(program);
  program.Join();

  std::vector<Shard> shards = program.ShardsOf(plan.heads()[0].weight);
  std::vector<Part> made;
  made.reserve(shards.size());
  for (Shard& shard : shards) made.push_back(Distribute(call, plan, inputs, shard));
  std::vector<BlockSum> input_gradients;
  for (const HeadNames& names : plan.heads()) {
    BlockSum sum;
    if (call.WantsGradient(names.input)) {
      sum = input_gradients.emplace_back(shards, plan.chunk_rows(), call[names.input].shape.back(),
                                         program.Gradient(names.input));
    }
    for (Shard& shard : shards)
      made[shard.index()].heads.emplace_back(call, program, shard, names, plan, sum);
  }
  std::vector<PartPtr> parts;
  parts.reserve(made.size());
  for (Part& part : made) parts.push_back(std::make_shared<Part>(std::move(part)));

  const auto stages = [parts, input_gradients, rows = plan.rows(), each = plan.chunk_rows(),
                       home = program.index(), has_softmax = plan.HasSoftmaxPass(),
                       has_gradient = !call.wrt.empty()](int64_t turn) {
    const RowRange chunk = {turn * each, std::min(each, rows - turn * each)};
    std::vector<Stage> three(3);
    for (const PartPtr& part : parts) {
      const bool differentiates = has_gradient && part->blocks.count > 0;
      if (has_softmax && part->blocks.count > 0) three[0].loops.push_back(Summarize(part, chunk));
      if (has_softmax && (differentiates || part->site == home))
        Merge(parts, *part, chunk, three[1]);
      if (differentiates) three[1].loops.push_back(Differentiate(part, chunk, has_softmax));
    }
    for (const BlockSum& sum : input_gradients) sum.Finish(chunk, three[2]);
    std::erase_if(three, [](const Stage& stage) { return stage.loops.empty(); });
    if (three.empty()) three.emplace_back().Launch(home, {});
    return three;
  };
  // A call with no rows has one, empty chunk, which writes the gradients' zeros.
  program.Run(
      Repeat{std::max<int64_t>(kernels::CeilDiv(plan.rows(), plan.chunk_rows()), 1), stages});
}

}  // namespace lossd::server
