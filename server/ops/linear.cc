#include "server/framework/forms.h"
#include "server/framework/program.h"
#include "server/ops/block_sum.h"
#include "server/ops/exact_tiles.h"
#include "server/ops/registry.h"

namespace lossd::server {
namespace {

using kernels::Matrix;
using kernels::Product;

void Advise(const std::vector<Operand>& operands, Violation& violation) {
  AdviseOnTransposedWeight("input", "weight", operands, violation);
}

// Each shard has some of the outputs, which are columns of the result and of its gradient.
class Layer {
 public:
  Layer(const BoundCall& call, Program& program)
      : call_(call), program_(program), shape_(call["input"].shape), inputs_(shape_.back()) {
    shape_.pop_back();
    rows_ = ElementCount(shape_);
    if (call["weight"].shape.size() == 2) {
      outputs_ = shape_.emplace_back(call["weight"].shape[0]);
      shards_ = program.ShardsOf("weight");
    }
    bias_is_shared_ =
        call.Has("bias") && (shards_.empty() || call["bias"].shape != Shape{outputs_});
    program.Join();
    const bool uses_input = !call.gradients_only || call.WantsGradient("weight");
    for (Shard& shard : shards_) {
      const int64_t count = uses_input && shard.rows().count > 0 ? rows_ * inputs_ : 0;
      operands_.push_back({shard.Receive(program.Floats("input"), count), shard.Floats("weight")});
    }
    if (!shards_.empty()) return;
    // A vector is one row.
    shards_.emplace_back(program, program.index(), RowRange{0, 1}, 1);
    operands_.push_back({program.Floats("input"), program.Floats("weight")});
  }

  void Forward() {
    const auto output = program_.SkippableOutput(ResultType(call_["input"].dtype), shape_);
    if (!output) return;
    std::vector<kernels::FloatsOut> parts;
    for (Shard& shard : shards_) {
      const int64_t columns = shard.rows().count;
      parts.push_back(shards_.size() == 1 ? *output
                                          : shard.Workspace(output->type, {rows_, columns}));
      const auto& [input, weight] = operands_[shard.index()];
      Multiply(shard, /*left_is_gradient=*/false,
               {.left = {input, inputs_, 1},
                .right = Transposed({weight, inputs_, 1}),
                .rows = rows_,
                .columns = columns,
                .depth = inputs_,
                .bias = bias_is_shared_ ? shard.Receive(program_.Floats("bias"), 1)
                                        : shard.Floats("bias"),
                .bias_stride = bias_is_shared_ ? 0 : 1,
                .out = parts.back()});
    }
    if (shards_.size() == 1) return;
    program_.Join();
    for (const Shard& shard : shards_) {
      const auto [first, columns] = shard.rows();
      kernels::FloatsOut part = parts[shard.index()];
      if (!shard.is_home()) {
        const Shape shape = {rows_, columns};
        part = program_.Workspace(part.type, shape);
        program_.Fetch(shard, parts[shard.index()].data, part.data, ByteCount(part.type, shape));
      }
      program_.Launch(kernels::CopyRows{.in = {part.data, part.type},
                                        .in_stride = columns,
                                        .rows = rows_,
                                        .width = columns,
                                        .out = From(*output, first),
                                        .out_stride = outputs_});
    }
  }

  void Backward() {
    const kernels::FloatsIn whole = program_.GradOutput(ElementCount(shape_));
    const std::vector<Matrix> upstreams = Distribute(whole);
    const bool is_vector = call_["weight"].shape.size() == 1;
    for (Shard& shard : shards_) {
      const Matrix& upstream = upstreams[shard.index()];
      const int64_t columns = shard.rows().count;
      if (call_.WantsGradient("weight")) {
        Multiply(shard, /*left_is_gradient=*/true,
                 {.left = Transposed(upstream),
                  .right = {operands_[shard.index()].input, inputs_, 1},
                  .rows = columns,
                  .columns = inputs_,
                  .depth = rows_,
                  .out = is_vector ? program_.Gradient("weight") : shard.Gradient("weight")});
      }
      if (call_.WantsGradient("bias") && !bias_is_shared_)
        SumRows(shard, upstream, rows_, columns, shard.Gradient("bias"));
    }
    if (call_.WantsGradient("bias") && bias_is_shared_)
      SumRows(program_, {whole, 1, 1}, ElementCount(shape_), 1, program_.Gradient("bias"));
    if (call_.WantsGradient("input")) SumInputGradient(upstreams);
  }

 private:
  struct Operands {
    kernels::FloatsIn input;
    kernels::FloatsIn weight;
  };

  void Multiply(Site& site, bool left_is_gradient, const Product& product) const {
    if (SlicesOf(call_) == 0) return site.Launch(product);
    const ExactTiles tiles(site, SlicesOf(call_), product, left_is_gradient);
    site.Launch(tiles.turns(), [=](int64_t turn) { return tiles.Turn(product, turn); });
  }

  static void SumRows(Site& site, const Matrix& terms, int64_t rows, int64_t columns,
                      kernels::FloatsOut out) {
    site.Launch(Product{.left = {{site.Constant(1.0F)}, 0, 0},
                        .right = terms,
                        .rows = 1,
                        .columns = columns,
                        .depth = rows,
                        .out = out});
  }

  // Each shard's columns.
  std::vector<Matrix> Distribute(kernels::FloatsIn whole) {
    std::vector<Matrix> parts;
    for (const Shard& shard : shards_) {
      const auto [first, columns] = shard.rows();
      parts.push_back({From(whole, first), outputs_, 1});
      if (shard.reaches_home()) continue;
      const kernels::FloatsOut packed =
          program_.Workspace(ResultType(whole.type), {rows_, columns});
      program_.Launch(kernels::CopyRows{.in = From(whole, first),
                                        .in_stride = outputs_,
                                        .rows = rows_,
                                        .width = columns,
                                        .out = packed,
                                        .out_stride = columns});
      parts.back() = {{packed.data, packed.type}, columns, 1};
    }
    program_.Join();
    for (Shard& shard : shards_) {
      kernels::FloatsIn& values = parts[shard.index()].values;
      values = shard.Receive(values, rows_ * shard.rows().count);
    }
    return parts;
  }

  // Those of the input's gradient, one for each of the shard's blocks.
  void AddPartials(Shard& shard, const Matrix& upstream, const BlockSum& sum) const {
    const RowRange all = {0, rows_};
    const RowRange blocks = BlocksOf(shard.rows());
    const int site = shard.index();
    const auto partial = [=, width = inputs_, weight = operands_[site].weight,
                          own = shard.rows()](int64_t block) {
      const auto [first, count] = RowsOfBlock(own, block);
      return Product{.left = {From(upstream.values, first), upstream.row_stride, 1},
                     .right = {From(weight, first * width), width, 1},
                     .rows = all.count,
                     .columns = width,
                     .depth = count};
    };
    if (SlicesOf(call_) == 0) {
      return shard.Launch(blocks.count, [=](int64_t turn) {
        std::vector<Kernel> kernels;
        sum.Add(site, blocks.first + turn, partial(blocks.first + turn), all, kernels);
        return kernels;
      });
    }
    if (blocks.count == 0) return;
    const ExactTiles tiles(shard, SlicesOf(call_), partial(blocks.first),
                           /*left_is_gradient=*/true);
    shard.Launch(ElementCount({{blocks.count, tiles.turns()}}), [=](int64_t turn) {
      const int64_t block = blocks.first + turn / tiles.turns();
      const BlockSum::Place place = sum.PlaceOf(site, block, all);
      Product product = partial(block);
      product.out = place.out;
      return tiles.Turn(product, turn % tiles.turns(), place.earlier);
    });
  }

  void SumInputGradient(const std::vector<Matrix>& upstreams) {
    const BlockSum sum(shards_, rows_, inputs_, program_.Gradient("input"));
    // There can be very many blocks of no elements, for no memory at all.
    if (ElementCount({{rows_, inputs_}}) == 0) return;
    for (Shard& shard : shards_) AddPartials(shard, upstreams[shard.index()], sum);
    Stage total;
    sum.Finish({0, rows_}, total);
    program_.Run(std::move(total));
  }

  const BoundCall& call_;
  Program& program_;
  Shape shape_;  // Of the output.
  const int64_t inputs_;
  int64_t rows_;
  int64_t outputs_ = 1;
  bool bias_is_shared_;
  std::vector<Shard> shards_;
  std::vector<Operands> operands_;
};

void Emit(const BoundCall& call, Program& program) {
  Layer layer(call, program);
  layer.Forward();
  if (!call.wrt.empty()) layer.Backward();
}

Form WithShapes(const std::string& weight_dimensions, const std::string& bias_dimensions) {
  Form form = {Float("input", "...,I").Differentiable(),
               Float("weight", weight_dimensions).Differentiable(),
               Float("bias", bias_dimensions).Optional().Differentiable()};
  for (ArgumentSpec& argument : form) argument.shardable = argument.dimensions.starts_with('O');
  return form;
}

}  // namespace

Op LinearOp() {
  return {
      .name = "linear",
      .summary = "`input` times the transpose of `weight`, plus `bias`.",
      .forms = {WithShapes("O,I", "O"), WithShapes("O,I", "1"), WithShapes("O,I", ""),
                WithShapes("I", "")},
      .options = {PrecisionOption()},
      .returns = "[...,O], or [...] for a 1-D `weight`, in the type of `input`.",
      .advise = Advise,
      .emit = Emit,
  };
}

}  // namespace lossd::server
