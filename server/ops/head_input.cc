#include "server/ops/head_input.h"

#include <utility>

namespace lossd::server {

Kernel Normalizing(kernels::FloatsIn rows, int64_t count, int64_t width, float* out) {
  return kernels::RowLoss{.formula = kernels::RowFormula::kUnit,
                          .inputs = {rows},
                          .rows = count,
                          .width = width,
                          .gradients = {{out}}};
}

Kernel Unnormalizing(const float* gradient, kernels::FloatsIn rows, int64_t count, int64_t width,
                     kernels::FloatsOut out) {
  return kernels::RowLoss{.formula = kernels::RowFormula::kThroughUnit,
                          .inputs = {{gradient}, rows},
                          .rows = count,
                          .width = width,
                          .gradients = {out}};
}

HeadInput::HeadInput(const BoundCall& call, Program& program, Shard& shard, const Head& head,
                     const HeadPlan& plan, KeptRows kept)
    : kept_(std::move(kept)), normalizes_(head.normalizes), width_(call[head.weight].shape[1]) {
  if (shard.rows().count == 0 && !shard.is_home()) return;
  all_ = shard.Receive(program.Floats(head.input), plan.rows() * width_);
  if (plan.PreparesInput(head)) prepared_ = shard.Workspace<float>(plan.chunk_rows() * width_);
}

kernels::FloatsIn HeadInput::Gather(RowRange chunk, std::vector<Kernel>& kernels) const {
  if (!kept_.skips()) return From(all_, chunk.first * width_);
  kernels.emplace_back(kernels::CopyRows{.in = all_,
                                         .in_stride = width_,
                                         .rows = chunk.count,
                                         .width = width_,
                                         .out = {prepared_},
                                         .out_stride = width_,
                                         .in_rows = kept_.Places(chunk)});
  return {prepared_};
}

void HeadInput::Prepare(RowRange chunk, std::vector<Kernel>& kernels) const {
  const kernels::FloatsIn rows = Gather(chunk, kernels);
  if (normalizes_) kernels.push_back(Normalizing(rows, chunk.count, width_, prepared_));
}

kernels::FloatsIn HeadInput::Rows(RowRange chunk) const {
  if (normalizes_ || kept_.skips()) return {prepared_};
  return From(all_, chunk.first * width_);
}

void HeadInput::Undo(RowRange chunk, float* gradient, kernels::FloatsOut out,
                     std::vector<Kernel>& kernels) const {
  if (normalizes_) {
    const kernels::FloatsIn rows = Gather(chunk, kernels);
    kernels.push_back(Unnormalizing(gradient, rows, chunk.count, width_, {gradient}));
  }
  kernels.emplace_back(kernels::CopyRows{.in = {gradient},
                                         .in_stride = width_,
                                         .rows = chunk.count,
                                         .width = width_,
                                         .out = From(out, kept_.skips() ? 0 : chunk.first * width_),
                                         .out_stride = width_,
                                         .out_rows = kept_.Places(chunk)});
}

InputGradient::InputGradient(const BoundCall& call, Program& program, std::vector<Shard>& shards,
                             const Head& head, const HeadPlan& plan, const KeptRows& kept)
    : is_wanted_(call.WantsGradient(head.input)),
      is_direct_(!head.normalizes && !kept.skips()),
      home_(program.index()),
      out_(program.Gradient(head.input)) {
  if (!is_wanted_) return;
  const int64_t width = call[head.weight].shape[1];
  if (plan.PreparesInput(head)) of_chunk_ = program.Workspace<float>(plan.chunk_rows() * width);
  if (kept.skips()) program.Zero(out_.data, out_.type, plan.rows() * width);
  sum_ = {shards, plan.chunk_rows(), width, is_direct_ ? out_ : kernels::FloatsOut{of_chunk_}};
}

void InputGradient::Finish(RowRange chunk, const HeadInput& input, Stage& stage) const {
  if (!is_wanted_) return;
  sum_.Finish(RowsOf(chunk), stage);
  if (is_direct_) return;
  std::vector<Kernel> kernels;
  input.Undo(chunk, of_chunk_, out_, kernels);
  stage.Launch(home_, std::move(kernels));
}

}  // namespace lossd::server
