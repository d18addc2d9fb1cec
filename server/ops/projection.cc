#include "server/ops/projection.h"

#include <algorithm>

namespace lossd::server {

using kernels::Product;

Projection::Projection(const BoundCall& call, Program& program, Shard& shard, const Head& head,
                       const HeadPlan& plan, const KeptRows& kept, InputGradient grad_input)
    : site_(shard.index()),
      classes_(shard.rows()),
      head_(head),
      kept_(kept),
      width_(call[head.weight].shape[1]),
      slots_(std::min(plan.slots(), BlocksOf(classes_).count)),
      slot_floats_(
          AlignedFloats(plan.chunk_rows(), std::min<int64_t>(classes_.count, kernels::kBlock))),
      input_(call, program, shard, head, plan, kept),
      weight_(shard.Floats(head.weight)),
      bias_(shard.Floats(head.bias)),
      grad_input_(std::move(grad_input)),
      grad_weight_(MakeSum(call, shard, head.weight, plan.chunk_rows() < plan.rows())),
      grad_bias_(MakeSum(call, shard, head.bias,
                         std::min<int64_t>(plan.chunk_rows(), kernels::kSegment) < plan.rows())),
      logits_(shard.Workspace<float>(slots_ * slot_floats_)),
      one_(grad_bias_.wanted ? shard.Constant(1.0F) : nullptr),
      bias_chains_(shard.Workspace<float>(
          grad_bias_.wanted && plan.chunk_rows() < plan.rows() ? classes_.count : 0)) {
  if (classes_.count == 0) return;
  if (const auto needs = plan.ExactNeeds(head, plan.chunk_rows(), slots_))
    exact_.emplace(*needs, AllocatorOf(shard));
  if (head.margin) slopes_ = shard.Workspace<float>(plan.chunk_rows());
  if (!head.normalizes) return;
  const int64_t block_floats = std::min<int64_t>(classes_.count, kernels::kBlock) * width_;
  unit_weight_ = shard.Workspace<float>(block_floats);
  if (grad_weight_.wanted && grad_weight_.out.type != DType::kFloat32)
    grad_unit_weight_ = shard.Workspace<float>(block_floats);
}

Projection::Sum Projection::MakeSum(const BoundCall& call, Shard& shard, const std::string& name,
                                    bool has_many_parts) {
  if (!call.WantsGradient(name)) return {};
  const kernels::FloatsOut out = shard.Gradient(name);
  if (out.type == DType::kFloat32) return {true, out, static_cast<float*>(out.data)};
  const int64_t count = shard.rows().count * RowsOf(call[name].shape).width;
  return {true, out, has_many_parts ? shard.Workspace<float>(count) : nullptr};
}

int64_t Projection::SlotOf(int64_t block) const {
  return std::min(block - BlocksOf(classes_).first, slots_ - 1);
}

float* Projection::Logits(int64_t block) const {
  return From(logits_, SlotOf(block) * slot_floats_);
}

bool Projection::Keeps(int64_t block) const {
  const RowRange blocks = BlocksOf(classes_);
  return slots_ == blocks.count || block - blocks.first < slots_ - 1;
}

kernels::FloatsIn Projection::WeightOf(int64_t block) const {
  return From(weight_, RowsOfBlock(classes_, block).first * width_);
}

void Projection::NormalizeWeight(int64_t block, std::vector<Kernel>& kernels) const {
  const int64_t count = RowsOfBlock(classes_, block).count;
  if (head_.normalizes)
    kernels.push_back(Normalizing(WeightOf(block), count, width_, unit_weight_));
}

HeadBlock Projection::BlockOf(RowRange chunk, int64_t block) const {
  const auto [first, count] = RowsOfBlock(classes_, block);
  return {.input = input_.Rows(chunk),
          .rows = chunk.count,
          .weight = head_.normalizes ? kernels::FloatsIn{unit_weight_} : WeightOf(block),
          .bias = head_.IsShaped() ? kernels::FloatsIn() : From(bias_, first),
          .classes = {classes_.first + first, count},
          .logits = Logits(block),
          .slot = SlotOf(block)};
}

kernels::BendTargets Projection::Bending(RowRange chunk, int64_t block) const {
  const HeadBlock part = BlockOf(chunk, block);
  return {.logits = part.logits,
          .rows = chunk.count,
          .classes = part.classes.count,
          .first_class = part.classes.first,
          .targets = kept_.Targets(chunk),
          .input = static_cast<const float*>(part.input.data),
          .weight = unit_weight_,
          .width = width_,
          .margin = head_.margin.value_or(kernels::Margin()),
          .slopes = slopes_};
}

void Projection::PrepareForward(RowRange chunk, std::vector<Kernel>& kernels) const {
  input_.Prepare(chunk, kernels);
  if (exact_) exact_->PrepareForward(input_.Rows(chunk), chunk.count, kernels);
}

void Projection::Forward(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const {
  const HeadBlock part = BlockOf(chunk, block);
  NormalizeWeight(block, kernels);
  if (exact_) {
    exact_->Forward(part, kernels);
  } else {
    kernels.emplace_back(Product{.left = {part.input, width_, 1},
                                 .right = Transposed({part.weight, width_, 1}),
                                 .rows = chunk.count,
                                 .columns = part.classes.count,
                                 .depth = width_,
                                 .bias = part.bias,
                                 .out = {part.logits}});
  }
  if (head_.margin) kernels.emplace_back(Bending(chunk, block));
  if (!head_.IsShaped()) return;
  kernels.emplace_back(
      kernels::ShapeLogits{.logits = part.logits,
                           .rows = chunk.count,
                           .classes = part.classes.count,
                           .bias = From(bias_, part.classes.first - classes_.first),
                           .shape = head_.shape});
}

kernels::DeferredSteps Projection::StepsOf(RowRange chunk, int64_t block) const {
  return exact_ ? exact_->StepsOf(BlockOf(chunk, block)) : kernels::DeferredSteps();
}

void Projection::PrepareBackward(RowRange chunk, std::vector<Kernel>& kernels) const {
  if (exact_ && grad_weight_.wanted)
    exact_->PrepareBackward(input_.Rows(chunk), chunk.count, kernels);
}

void Projection::Backward(RowRange chunk, int64_t block, bool follows_forward,
                          std::vector<Kernel>& kernels) const {
  if (grad_bias_.wanted) AddToBias(chunk, block, kernels);
  if (!grad_input_.is_wanted() && !grad_weight_.wanted) return;
  if (head_.margin) {
    kernels::BendTargets bending = Bending(chunk, block);
    bending.is_gradient = true;
    kernels.emplace_back(bending);
  }
  if (exact_) exact_->TakeTargets(BlockOf(chunk, block), kept_.Targets(chunk), kernels);
  if (grad_input_.is_wanted()) {
    if (!follows_forward) NormalizeWeight(block, kernels);
    AddToInput(chunk, block, kernels);
  }
  if (grad_weight_.wanted) AddToWeight(chunk, block, kernels);
}

void Projection::AddToInput(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const {
  const HeadBlock part = BlockOf(chunk, block);
  const BlockSum& sum = grad_input_.sum();
  const RowRange rows = grad_input_.RowsOf(chunk);
  if (exact_) return exact_->AddToInput(part, sum.PlaceOf(site_, block, rows), kernels);
  const Product partial = {.left = {{part.logits}, part.classes.count, 1},
                           .right = {part.weight, width_, 1},
                           .rows = chunk.count,
                           .columns = width_,
                           .depth = part.classes.count};
  sum.Add(site_, block, partial, rows, kernels);
}

void Projection::AddToWeight(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const {
  const auto [first, count] = RowsOfBlock(classes_, block);
  const bool is_last = chunk.end() == kept_.count();
  const kernels::FloatsOut whole = From(grad_weight_.out, first * width_);
  float* const so_far = From(grad_weight_.so_far, first * width_);
  const float* const carried = chunk.first == 0 ? nullptr : so_far;
  kernels::FloatsOut out = {so_far};
  const bool needs_room = head_.normalizes && whole.type != DType::kFloat32;
  if (is_last) out = needs_room ? kernels::FloatsOut{grad_unit_weight_} : whole;
  if (exact_) {
    exact_->AddToWeight(BlockOf(chunk, block), carried, out, kernels);
  } else {
    // One chain over all the rows, since segments would need a second copy of the weight.
    kernels.emplace_back(Product{.left = {{Logits(block)}, 1, count},
                                 .right = {input_.Rows(chunk), width_, 1},
                                 .rows = count,
                                 .columns = width_,
                                 .depth = chunk.count,
                                 .out = out,
                                 .carried = carried});
  }
  if (is_last && head_.normalizes)
    kernels.push_back(
        Unnormalizing(static_cast<float*>(out.data), WeightOf(block), count, width_, whole));
}

// In the segments of an ordinary product over all the rows, wherever the chunks fall and whichever
// rows are ignored. Its terms mostly share a sign, so one long chain would lose far more than the
// weight's does.
void Projection::AddToBias(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const {
  const auto [first, count] = RowsOfBlock(classes_, block);
  float* const chains = chunk.count < kept_.count() ? From(bias_chains_, first) : nullptr;
  float* const so_far = From(grad_bias_.so_far, first);
  int64_t begin = chunk.first;
  do {
    const RowRange segment = kept_.SegmentOf(begin);
    const int64_t end = std::min(chunk.end(), segment.end());
    Product part = {.left = {{one_}, 0, 0},
                    .right = {{From(Logits(block), (begin - chunk.first) * count)}, count, 1},
                    .rows = 1,
                    .columns = count,
                    .depth = end - begin,
                    .out = {chains},
                    .carried = begin == segment.first ? nullptr : chains};
    if (end == segment.end()) {
      part.bias = {segment.first == 0 ? nullptr : so_far};
      part.out = end == kept_.count() ? From(grad_bias_.out, first) : kernels::FloatsOut{so_far};
    }
    kernels.emplace_back(part);
    begin = end;
  } while (begin < chunk.end());
}

}  // namespace lossd::server
