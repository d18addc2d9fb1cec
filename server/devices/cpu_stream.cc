#include "server/devices/cpu_stream.h"

#include <algorithm>

#include "kernels/math/head_losses.h"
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

Split SplitRows(const kernels::CrossEntropy& args, int threads) {
  return SplitWork(args.outer * args.inner, args.classes + kRowOverhead, threads);
}

struct Grid {
  int64_t tasks() const { return rows.tasks() * columns.tasks(); }

  Split rows;
  Split columns;
};

// Each block packs its own operands, so blocks are as large and as square as the threads allow.
Grid SplitProduct(const kernels::Product& args, int threads) {
  const auto cut = [](int64_t count, int64_t parts, int64_t multiple) {
    return Split{count, std::max<int64_t>(1, CeilDiv(CeilDiv(count, parts), multiple)) * multiple};
  };
  if (args.rows == 0 || args.columns == 0) return {{0, 1}, {0, 1}};
  const double fmas =
      static_cast<double>(args.rows * args.columns) * static_cast<double>(args.depth);
  const auto sharers =
      static_cast<int64_t>(std::clamp(fmas / (64.0 * kSmallestTask), 1.0, 1.0 * threads));
  int64_t down = CeilDiv(args.rows, kernels::kMaxProductRows);
  int64_t across = CeilDiv(args.columns, kernels::kMaxProductColumns);
  while (down * across % sharers != 0 && down * across < 4 * sharers) {
    ++(args.rows / down > args.columns / across ? down : across);
  }
  return {cut(args.rows, down, kernels::kProductRowStep),
          cut(args.columns, across, kernels::kProductColumnStep)};
}

class Launcher {
 public:
  Launcher(const kernels::HostKernels& kernels, ThreadTeam& team, Scratch scratch,
           const Cancellation& cancellation)
      : kernels_(kernels), team_(team), scratch_(scratch), cancellation_(cancellation) {}

  void operator()(const kernels::Fill& args) { Over(kernels::Run, args, args.count, 1); }
  void operator()(const kernels::WidenIndices& args) { Over(kernels::Run, args, args.count, 2); }
  void operator()(const kernels::TargetWeights& args) { Over(kernels::Run, args, args.count, 1); }
  void operator()(const kernels::OffsetsToBounds& args) { kernels::Run(args); }
  void operator()(const kernels::ResetBounds& args) { kernels::Run(args); }
  void operator()(const kernels::Scan& args) { kernels::Run(args); }
  void operator()(const kernels::SortByRow& args) { kernels::Run(args); }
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
  void operator()(const kernels::AddRows& args) {
    Over(kernels_.add_rows, args, args.count, args.width);
  }
  void operator()(const kernels::Update& args) {
    Over(kernels_.update, args, args.count, args.width);
  }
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

  void operator()(const kernels::CrossEntropy& args) {
    const Split rows = SplitRows(args, ThreadsWithScratch(args));
    WithScratch(args, rows.tasks(), [&](int64_t task, float* scratch) {
      kernels_.cross_entropy(args, rows[task], scratch);
    });
  }

  void operator()(const kernels::Product& args) {
    const Grid grid = SplitProduct(args, ThreadsWithScratch(args));
    WithScratch(args, grid.tasks(), [&](int64_t task, float* scratch) {
      kernels_.product(args, grid.rows[task % grid.rows.tasks()],
                       grid.columns[task / grid.rows.tasks()], scratch);
    });
  }

 private:
  template <class Args>
  using RangeKernel = void (*)(const Args&, Range);

  template <class Args>
  void Over(RangeKernel<Args> kernel, const Args& args, int64_t count, int64_t elements_each) {
    const Split split = SplitWork(count, elements_each, team_.size());
    team_.Run(split.tasks(), team_.size(), [&](int64_t task, int /*thread*/) {
      if (!cancellation_.IsCancelled()) kernel(args, split[task]);
    });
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

  int ThreadsWithScratch(const Kernel& kernel) const {
    const int64_t each = LeastScratchBytes(kernel);
    return each == 0 ? team_.size()
                     : std::clamp<int64_t>(std::ssize(scratch_) / each, 1, team_.size());
  }

  // Calls run(task, scratch) for each task, on as many threads as there is scratch for.
  template <class Run>
  void WithScratch(const Kernel& kernel, int64_t tasks, Run run) {
    const int64_t each = LeastScratchBytes(kernel);
    team_.Run(tasks, ThreadsWithScratch(kernel), [&](int64_t task, int thread) {
      if (cancellation_.IsCancelled()) return;
      run(task, reinterpret_cast<float*>(scratch_.data() + thread * each));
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
  const auto for_all_threads = [&](int64_t tasks) {
    return ElementCount({{std::min<int64_t>(team_.size(), tasks), LeastScratchBytes(kernel)}});
  };
  if (const auto* args = std::get_if<kernels::CrossEntropy>(&kernel)) {
    return for_all_threads(SplitRows(*args, team_.size()).tasks());
  }
  if (const auto* args = std::get_if<kernels::Product>(&kernel)) {
    return for_all_threads(SplitProduct(*args, team_.size()).tasks());
  }
  return 0;
}

}  // namespace lossd::server
