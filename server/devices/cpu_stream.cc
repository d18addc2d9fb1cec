#include "server/devices/cpu_stream.h"

#include <algorithm>

#include "kernels/math/head_formula.h"
#include "kernels/math/lane.h"

namespace lossd::server {
namespace {

using kernels::CeilDiv;
using kernels::kTile;
using kernels::Range;

// The elements of work below which waking another thread costs more than it saves.
constexpr int64_t kSmallestTask = 32 << 10;

// More tasks than threads, so that one slow thread does not hold up the rest.
constexpr int64_t kTasksPerThread = 16;

// A cancellation is seen between tasks.
constexpr int64_t kLargestTask = 16 << 20;

// What starting a row costs, in elements.
constexpr int64_t kRowOverhead = 64;

// `count` units, cut into ranges of `step`.
struct Split {
  int64_t tasks() const { return CeilDiv(count, step); }
  Range operator[](int64_t task) const { return {task * step, std::min(count, (task + 1) * step)}; }

  int64_t count;
  int64_t step;
};

Split SplitWork(int64_t count, int64_t elements_each, int threads) {
  const auto units = [&](int64_t elements) {
    return CeilDiv(elements, std::max<int64_t>(elements_each, 1));
  };
  return {count, std::clamp(CeilDiv(count, threads * kTasksPerThread), units(kSmallestTask),
                            units(kLargestTask))};
}

struct Grid {
  int64_t tasks() const { return rows.tasks() * columns.tasks(); }

  Split rows;
  Split columns;
};

// Each block packs its own operands, so blocks are as large and as square as the threads allow.
Grid SplitProduct(int64_t rows, int64_t columns, int64_t depth, int threads) {
  const auto cut = [](int64_t count, int64_t parts, int64_t multiple) {
    return Split{count, std::max<int64_t>(1, CeilDiv(CeilDiv(count, parts), multiple)) * multiple};
  };
  if (rows == 0 || columns == 0) return {{0, 1}, {0, 1}};
  const double fmas = static_cast<double>(rows * columns) * static_cast<double>(depth);
  const auto sharers =
      static_cast<int64_t>(std::clamp(fmas / (64.0 * kSmallestTask), 1.0, 1.0 * threads));
  int64_t down = CeilDiv(rows, kernels::kMaxProductRows);
  int64_t across = CeilDiv(columns, kernels::kMaxProductColumns);
  while (down * across % sharers != 0 && down * across < 4 * sharers) {
    ++(rows / down > columns / across ? down : across);
  }
  return {cut(rows, down, kernels::kProductRowStep),
          cut(columns, across, kernels::kProductColumnStep)};
}

// The tasks of the kernels that take scratch.
Split TasksOf(const kernels::CrossEntropy& args, int threads) {
  return SplitWork(args.outer * args.inner, args.classes + kRowOverhead, threads);
}
Split TasksOf(const kernels::RoundLines& args, int threads) {
  const Split strips = SplitWork(CeilDiv(args.out.lines, kernels::kRoundedLineStep),
                                 args.out.depth * kernels::kRoundedLineStep, threads);
  return {args.out.lines, strips.step * kernels::kRoundedLineStep};
}
Grid TasksOf(const kernels::Product& args, int threads) {
  return SplitProduct(args.rows, args.columns, args.depth, threads);
}
Grid TasksOf(const kernels::ExactProduct& args, int threads) {
  return SplitProduct(args.left.lines, args.right.lines, args.left.depth, threads);
}

class Launcher {
 public:
  Launcher(const kernels::HostKernels& kernels, ThreadTeam& team, Scratch scratch,
           const Cancellation& cancellation)
      : kernels_(kernels), team_(team), scratch_(scratch), cancellation_(cancellation) {}

  void operator()(const kernels::Fill& args) { Over(kernels::Run, args, args.count, 1); }
  void operator()(const kernels::WidenIndices& args) { Over(kernels::Run, args, args.count, 2); }
  void operator()(const kernels::KeyIndices& args) { Over(kernels::Run, args, args.count, 2); }
  void operator()(const kernels::TargetWeights& args) { Over(kernels::Run, args, args.count, 1); }
  void operator()(const kernels::OffsetsToBounds& args) { kernels::Run(args); }
  void operator()(const kernels::ResetBounds& args) { kernels::Run(args); }
  void operator()(const kernels::Scan& args) { kernels::Run(args); }
  void operator()(const kernels::DistinctRows& args) { kernels::Run(args); }
  void operator()(const kernels::CountBelow& args) { kernels::Run(args); }
  void operator()(const kernels::SumTree& args) { kernels::Run(args); }
  void operator()(const kernels::Average& args) { kernels::Run(args); }
  void operator()(const kernels::Generate& args) { OverTiles(kernels_.generate, args); }
  void operator()(const kernels::SumTiles& args) { OverTiles(kernels_.sum_tiles, args); }
  void operator()(const kernels::ElementwiseLoss& args) {
    OverTiles(kernels_.elementwise_loss, args);
  }
  void operator()(const kernels::Gather& args) { OverPositions(kernels_.gather, args); }
  void operator()(const kernels::SegmentSum& args) { OverPositions(kernels_.segment_sum, args); }
  void operator()(const kernels::LookupDots& args) { OverPositions(kernels_.lookup_dots, args); }

  void operator()(const kernels::Bag& args) {
    const int64_t mean_length = args.lookup.count / std::max<int64_t>(args.bags, 1) + 1;
    Over(kernels_.bag, args, args.bags, ElementCount({{mean_length, args.lookup.width}}));
  }

  void operator()(const kernels::PickedLoss& args) {
    Over(kernels::Run, args, args.outer * args.inner, 4);
  }
  void operator()(const kernels::HardestTriplets& args) {
    Over(kernels::Run, args, args.count, args.count);
  }
  void operator()(const kernels::CopyRows& args) {
    Over(kernels_.copy_rows, args, args.rows, args.width);
  }
  void operator()(const kernels::NumberRows& args) {
    Over(kernels::Run, args, args.lookup.count, 4);
  }
  void operator()(const kernels::SortByRow& args) {
    constexpr int kBuckets = kernels::SortBuckets::kCount;
    const kernels::SortBuckets dealt = kernels::Deal(args);
    Over(kBuckets, 4 * args.count / kBuckets,
         [&](Range buckets) { kernels::Run(args, dealt, buckets); });
  }
  void operator()(const kernels::ListTerms& args) {
    Over(kernels::Run, args, args.sum.lookup.count, 4);
  }
  void operator()(const kernels::AddRows& args) {
    Over(kernels_.add_rows, args, args.count, args.width);
  }
  void operator()(const kernels::Update& args) {
    Over(kernels_.update, args, args.count, args.width);
  }
  void operator()(const kernels::UpdateList& args) {
    Over(args.count, args.width, [&](Range rows) { kernels::Run(args, rows, kernels_); });
  }
  void operator()(const kernels::SumEach& args) { Over(kernels::Run, args, args.count, kTile); }
  void operator()(const kernels::RowLoss& args) {
    Over(kernels_.row_loss, args, args.rows, args.width + kRowOverhead);
  }

  void operator()(const kernels::SummarizeBlock& args) {
    OverBlock(kernels_.summarize_block, args);
  }
  void operator()(const kernels::BlockGradient& args) { OverBlock(kernels_.block_gradient, args); }
  void operator()(const kernels::MergeBlocks& args) {
    Over(kernels::Run, args, args.loss.rows,
         (args.loss.classes / kernels::kBlock + 1) * kRowOverhead);
  }

  void operator()(const kernels::ShapeLogits& args) {
    Over(kernels_.shape_logits, args, args.rows, args.classes);
  }
  void operator()(const kernels::BendTargets& args) { Over(kernels::Run, args, args.rows, 4); }
  void operator()(const kernels::KeepLargest& args) {
    Over(kernels_.keep_largest, args, args.rows, args.classes);
  }
  void operator()(const kernels::SortLargest& args) {
    Over(kernels::Run, args, args.rows, args.parts * args.k * kRowOverhead);
  }
  void operator()(const kernels::CountKept& args) { kernels::Run(args); }
  void operator()(const kernels::ListKept& args) { kernels::Run(args); }

  void operator()(const kernels::TakeTargets& args) { kernels::Run(args); }
  void operator()(const kernels::CrossEntropy& args) { WithScratch(kernels_.cross_entropy, args); }
  void operator()(const kernels::RoundLines& args) { WithScratch(kernels_.round_lines, args); }
  void operator()(const kernels::Product& args) { WithScratch(kernels_.product, args); }
  void operator()(const kernels::ExactProduct& args) { WithScratch(kernels_.exact_product, args); }

 private:
  template <class Args>
  using RangeKernel = void (*)(const Args&, Range);

  void Over(int64_t count, int64_t elements_each, absl::FunctionRef<void(Range)> work) {
    const Split split = SplitWork(count, elements_each, team_.size());
    team_.Run(split.tasks(), team_.size(), [&](int64_t task, int /*thread*/) {
      if (!cancellation_.IsCancelled()) work(split[task]);
    });
  }

  template <class Args>
  void Over(RangeKernel<Args> kernel, const Args& args, int64_t count, int64_t elements_each) {
    Over(count, elements_each, [&](Range range) { kernel(args, range); });
  }

  template <class Args>
  void OverTiles(RangeKernel<Args> kernel, const Args& args) {
    Over(kernel, args, CeilDiv(args.count, kTile), kTile);
  }

  template <class Args>
  void OverPositions(RangeKernel<Args> kernel, const Args& args) {
    Over(kernel, args, args.lookup.count, args.lookup.width);
  }

  template <class Args>
  void OverBlock(RangeKernel<Args> kernel, const Args& args) {
    Over(kernel, args, args.loss.rows, kernels::BlockWidth(args.loss, args.block) + kRowOverhead);
  }

  // On as many threads as there is scratch for.
  template <class Args, class... Ranges>
  void WithScratch(void (*kernel)(const Args&, Ranges...), const Args& args) {
    const int64_t each = LeastScratchBytes(args);
    const int threads = each == 0
                            ? team_.size()
                            : std::clamp<int64_t>(std::ssize(scratch_) / each, 1, team_.size());
    const auto work = TasksOf(args, threads);
    team_.Run(work.tasks(), threads, [&](int64_t task, int thread) {
      if (cancellation_.IsCancelled()) return;
      auto* const scratch = reinterpret_cast<float*>(scratch_.data() + thread * each);
      if constexpr (std::is_same_v<decltype(work), const Grid>) {
        kernel(args, work.rows[task % work.rows.tasks()], work.columns[task / work.rows.tasks()],
               scratch);
      } else {
        kernel(args, work[task], scratch);
      }
    });
  }

  const kernels::HostKernels& kernels_;
  ThreadTeam& team_;
  const Scratch scratch_;
  const Cancellation& cancellation_;
};

}  // namespace

void CpuStream::LaunchCancellable(const Kernel& kernel, Scratch scratch,
                                  const Cancellation& cancellation) {
  if (!cancellation.IsCancelled())
    std::visit(Launcher(kernels_, team_, scratch, cancellation), kernel);
}

int64_t CpuStream::ScratchBytes(const Kernel& kernel) const {
  const auto tasks = [&](const auto& args) -> int64_t {
    if constexpr (requires { TasksOf(args, 1); }) return TasksOf(args, team_.size()).tasks();
    return 0;
  };
  return ElementCount(
      {{std::min<int64_t>(team_.size(), std::visit(tasks, kernel)), LeastScratchBytes(kernel)}});
}

}  // namespace lossd::server
