#include "server/ops/projection.h"

#include <algorithm>

namespace lossd::server {

using kernels::Product;

Projection::Projection(const BoundCall& call, Program& program, Shard& shard,
                       const HeadNames& names, const HeadPlan& plan, BlockSum grad_input)
    : site_(shard.index()),
      classes_(shard.rows()),
      rows_(plan.rows()),
      width_(call[names.weight].shape[1]),
      slots_(std::min(plan.slots(), BlocksOf(classes_).count)),
      slot_floats_(
          AlignedFloats(plan.chunk_rows(), std::min<int64_t>(classes_.count, kernels::kBlock))),
      input_(shard.Receive(program.Floats(names.input), classes_.count > 0 ? rows_ * width_ : 0)),
      weight_(shard.Floats(names.weight)),
      bias_(shard.Floats(names.bias)),
      wants_input_(call.WantsGradient(names.input)),
      grad_input_(std::move(grad_input)),
      grad_weight_(MakeSum(call, shard, names.weight, plan.chunk_rows() < rows_)),
      grad_bias_(MakeSum(call, shard, names.bias,
                         std::min<int64_t>(plan.chunk_rows(), kernels::kSegment) < rows_)),
      logits_(shard.Workspace<float>(slots_ * slot_floats_)),
      one_(grad_bias_.wanted ? shard.Constant(1.0F) : nullptr),
      bias_chains_(shard.Workspace<float>(
          grad_bias_.wanted && plan.chunk_rows() < rows_ ? classes_.count : 0)) {
  if (classes_.count == 0) return;
  if (const auto needs = plan.ExactNeeds(names, plan.chunk_rows(), slots_)) {
    exact_.emplace(*needs, AllocatorOf(shard));
  } else if (grad_weight_.wanted) {
    kept_input_ = shard.Workspace<float>(plan.chunk_rows() * width_);
  }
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

HeadBlock Projection::BlockOf(RowRange chunk, int64_t block) const {
  const auto [first, count] = RowsOfBlock(classes_, block);
  return {.input = From(input_, chunk.first * width_),
          .rows = chunk.count,
          .weight = From(weight_, first * width_),
          .bias = From(bias_, first),
          .classes = {classes_.first + first, count},
          .logits = Logits(block),
          .slot = SlotOf(block)};
}

void Projection::PrepareForward(RowRange chunk, std::vector<Kernel>& kernels) const {
  if (exact_) exact_->PrepareForward(From(input_, chunk.first * width_), chunk.count, kernels);
}

void Projection::Forward(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const {
  const HeadBlock part = BlockOf(chunk, block);
  if (exact_) return exact_->Forward(part, kernels);
  kernels.emplace_back(Product{.left = {part.input, width_, 1},
                               .right = Transposed({part.weight, width_, 1}),
                               .rows = chunk.count,
                               .columns = part.classes.count,
                               .depth = width_,
                               .bias = part.bias,
                               .out = {part.logits}});
}

kernels::DeferredSteps Projection::StepsOf(RowRange chunk, int64_t block) const {
  return exact_ ? exact_->StepsOf(BlockOf(chunk, block)) : kernels::DeferredSteps();
}

// Their logits' gradients are 0, but 0 times a NaN is not.
void Projection::PrepareBackward(RowRange chunk, const kernels::HeadLoss& loss,
                                 std::vector<Kernel>& kernels) const {
  if (!grad_weight_.wanted) return;
  if (exact_) return exact_->PrepareBackward(From(input_, chunk.first * width_), loss, kernels);
  kernels.emplace_back(kernels::CopyRows{.in = From(input_, chunk.first * width_),
                                         .in_stride = width_,
                                         .rows = chunk.count,
                                         .width = width_,
                                         .out = {kept_input_},
                                         .out_stride = width_,
                                         .targets = loss.targets,
                                         .ignore_index = loss.ignore_index});
}

void Projection::Backward(RowRange chunk, int64_t block, const kernels::HeadLoss& loss,
                          std::vector<Kernel>& kernels) const {
  if (grad_bias_.wanted) AddToBias(chunk, block, kernels);
  if (exact_) exact_->TakeTargets(BlockOf(chunk, block), loss, kernels);
  if (wants_input_) AddToInput(chunk, block, kernels);
  if (grad_weight_.wanted) AddToWeight(chunk, block, kernels);
}

void Projection::AddToInput(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const {
  const HeadBlock part = BlockOf(chunk, block);
  if (exact_) return exact_->AddToInput(part, grad_input_.PlaceOf(site_, block, chunk), kernels);
  const Product partial = {.left = {{part.logits}, part.classes.count, 1},
                           .right = {part.weight, width_, 1},
                           .rows = chunk.count,
                           .columns = width_,
                           .depth = part.classes.count};
  grad_input_.Add(site_, block, partial, chunk, kernels);
}

void Projection::AddToWeight(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const {
  const auto [first, count] = RowsOfBlock(classes_, block);
  float* const so_far = From(grad_weight_.so_far, first * width_);
  const float* const carried = chunk.first == 0 ? nullptr : so_far;
  const kernels::FloatsOut out =
      chunk.end() == rows_ ? From(grad_weight_.out, first * width_) : kernels::FloatsOut{so_far};
  if (exact_) return exact_->AddToWeight(BlockOf(chunk, block), carried, out, kernels);
  // One chain over all the rows, since segments would need a second copy of the weight.
  kernels.emplace_back(Product{.left = {{Logits(block)}, 1, count},
                               .right = {{kept_input_}, width_, 1},
                               .rows = count,
                               .columns = width_,
                               .depth = chunk.count,
                               .out = out,
                               .carried = carried});
}

// In the segments of an ordinary product, wherever the chunks fall. Its terms mostly share a sign,
// so one long chain would lose far more than the weight's does.
void Projection::AddToBias(RowRange chunk, int64_t block, std::vector<Kernel>& kernels) const {
  using kernels::kSegment;
  const auto [first, count] = RowsOfBlock(classes_, block);
  float* const chains = chunk.count < rows_ ? From(bias_chains_, first) : nullptr;
  float* const so_far = From(grad_bias_.so_far, first);
  int64_t begin = chunk.first;
  do {
    const int64_t end = std::min(chunk.end(), (begin / kSegment + 1) * kSegment);
    Product part = {.left = {{one_}, 0, 0},
                    .right = {{From(Logits(block), (begin - chunk.first) * count)}, count, 1},
                    .rows = 1,
                    .columns = count,
                    .depth = end - begin,
                    .out = {chains},
                    .carried = begin % kSegment == 0 ? nullptr : chains};
    if (end == rows_ || end % kSegment == 0) {
      part.bias = {begin < kSegment ? nullptr : so_far};
      part.out = end == rows_ ? From(grad_bias_.out, first) : kernels::FloatsOut{so_far};
    }
    kernels.emplace_back(part);
    begin = end;
  } while (begin < chunk.end());
}

}  // namespace lossd::server
