#include "tests/kernels/host_backend.h"

#include "kernels/math/lane.h"

namespace lossd::kernels {
namespace {

class Runner {
 public:
  explicit Runner(const HostKernels& kernels) : kernels_(kernels) {}

  void operator()(const Fill& args) { Run(args, {0, args.count}); }
  void operator()(const WidenIndices& args) { Run(args, {0, args.count}); }
  void operator()(const TargetWeights& args) { Run(args, {0, args.count}); }
  void operator()(const PickedLoss& args) { Run(args, {0, args.outer * args.inner}); }
  void operator()(const HardestTriplets& args) { Run(args, {0, args.count}); }
  void operator()(const RowLoss& args) { kernels_.row_loss(args, {0, args.rows}); }
  void operator()(const CopyRows& args) { kernels_.copy_rows(args, {0, args.rows}); }
  void operator()(const SummarizeBlock& args) {
    kernels_.summarize_block(args, {0, args.loss.rows});
  }
  void operator()(const MergeBlocks& args) { Run(args, {0, args.loss.rows}); }
  void operator()(const BlockGradient& args) { kernels_.block_gradient(args, {0, args.loss.rows}); }
  void operator()(const ShapeLogits& args) { kernels_.shape_logits(args, {0, args.rows}); }
  void operator()(const BendTargets& args) { Run(args, {0, args.rows}); }
  void operator()(const KeepLargest& args) { kernels_.keep_largest(args, {0, args.rows}); }
  void operator()(const SortLargest& args) { Run(args, {0, args.rows}); }
  void operator()(const CountKept& args) { Run(args); }
  void operator()(const ListKept& args) { Run(args); }
  void operator()(const NumberRows& args) { Run(args, {0, args.lookup.count}); }
  void operator()(const CountBelow& args) { Run(args); }
  void operator()(const ResetBounds& args) { Run(args); }
  void operator()(const OffsetsToBounds& args) { Run(args); }
  void operator()(const Scan& args) { Run(args); }
  void operator()(const SortByRow& args) { Run(args, Deal(args), {0, SortBuckets::kCount}); }
  void operator()(const ListTerms& args) { Run(args, {0, args.sum.lookup.count}); }
  void operator()(const DistinctRows& args) { Run(args); }
  void operator()(const AddRows& args) { kernels_.add_rows(args, {0, args.count}); }
  void operator()(const Update& args) { kernels_.update(args, {0, args.count}); }
  void operator()(const UpdateList& args) { Run(args, {0, args.count}, kernels_); }
  void operator()(const KeyIndices& args) { Run(args, {0, args.count}); }
  void operator()(const SumEach& args) { Run(args, {0, args.count}); }
  void operator()(const SumTree& args) { Run(args); }
  void operator()(const Average& args) { Run(args); }
  void operator()(const Generate& args) { kernels_.generate(args, Tiles(args.count)); }
  void operator()(const SumTiles& args) { kernels_.sum_tiles(args, Tiles(args.count)); }
  void operator()(const ElementwiseLoss& args) {
    kernels_.elementwise_loss(args, Tiles(args.count));
  }
  void operator()(const Gather& args) { kernels_.gather(args, {0, args.lookup.count}); }
  void operator()(const Bag& args) { kernels_.bag(args, {0, args.bags}); }
  void operator()(const SegmentSum& args) { kernels_.segment_sum(args, {0, args.lookup.count}); }
  void operator()(const LookupDots& args) { kernels_.lookup_dots(args, {0, args.lookup.count}); }
  void operator()(const CrossEntropy& args) {
    kernels_.cross_entropy(args, {0, args.outer * args.inner}, Scratch(ScratchFloats(args)));
  }

  void operator()(const TakeTargets& args) { Run(args); }
  void operator()(const RoundLines& args) {
    kernels_.round_lines(args, {0, args.out.lines}, Scratch(ScratchFloats(args)));
  }
  void operator()(const ExactProduct& args) {
    kernels_.exact_product(args, {0, args.left.lines}, {0, args.right.lines},
                           Scratch(ScratchFloats(args)));
  }

  void operator()(const Product& args) {
    float* const scratch = Scratch(ScratchFloats(args));
    for (int64_t row = 0; row < args.rows; row += kMaxProductRows) {
      for (int64_t column = 0; column < args.columns; column += kMaxProductColumns) {
        kernels_.product(args, {row, Least(args.rows, row + kMaxProductRows)},
                         {column, Least(args.columns, column + kMaxProductColumns)}, scratch);
      }
    }
  }

 private:
  struct alignas(64) Line {
    float floats[16];
  };

  static Range Tiles(int64_t count) { return {0, CeilDiv(count, kTile)}; }

  float* Scratch(int64_t floats) {
    scratch_.resize(floats / 16 + 1);
    return scratch_[0].floats;
  }

  const HostKernels& kernels_;
  std::vector<Line> scratch_;
};

}  // namespace

std::byte* HostBackend::Place(std::span<const std::byte> contents) {
  Bytes& block = blocks_.emplace_back(contents.begin(), contents.end());
  block.reserve(1);  // An optional argument with no elements is still not null.
  return block.data();
}

void HostBackend::Run(const Kernel& kernel) { std::visit(Runner(kernels_), kernel); }

}  // namespace lossd::kernels
