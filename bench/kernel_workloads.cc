#include "bench/kernel_workloads.h"

#include <algorithm>
#include <random>

#include "kernels/math/lane.h"

namespace lossd::kernels {
namespace {

constexpr double kOnePass = 1.1;
constexpr double kReadOnce = 1.02;  // Of long rows, beside which all else is small.

// Makes a kernel's tensors, and adds up their bytes.
class Tensors {
 public:
  explicit Tensors(GpuBackend& gpu) : gpu_(gpu) {}

  FloatsOut Out(int64_t count, DType type = DType::kFloat32) {
    bytes += count * ElementSize(type);
    largest = std::max(largest, count);
    return {gpu_.Allocate(count * ElementSize(type)), type};
  }

  FloatsIn In(int64_t count, DType type = DType::kFloat32) {
    const FloatsOut out = Out(count, type);
    gpu_.Run(Generate{out, count, Distribution::kUniform, static_cast<uint64_t>(bytes)});
    return {out.data, type};
  }

  float* Floats(int64_t count) { return static_cast<float*>(const_cast<void*>(In(count).data)); }

  int64_t* Int64s(const std::vector<int64_t>& values) {
    bytes += std::ssize(values) * int64_t{sizeof(int64_t)};
    largest = std::max<int64_t>(largest, std::ssize(values));
    return reinterpret_cast<int64_t*>(gpu_.Place(std::as_bytes(std::span(values))));
  }

  // i * step / every, for each i.
  int64_t* Steps(int64_t count, int64_t step = 0, int64_t every = 1) {
    std::vector<int64_t> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = i * step / every;
    return Int64s(values);
  }

  int64_t* Below(int64_t bound, int64_t count) {
    std::mt19937_64 random(1);
    std::vector<int64_t> values(count);
    std::vector<bool> drawn(bound);
    for (int64_t& value : values) {
      value = static_cast<int64_t>(random() % bound);
      drawn[value] = true;
    }
    distinct = std::count(drawn.begin(), drawn.end(), true);
    return Int64s(values);
  }

  // The table has a row for each index, which is also the bytes that a look-up must read.
  Lookup Rows(int64_t count, int64_t width, DType type = DType::kFloat32) {
    return {In(count * width, type), width, Below(count, count), count};
  }

  int64_t bytes = 0;
  int64_t largest = 0;   // In elements.
  int64_t distinct = 0;  // Of the last random indices.

 private:
  GpuBackend& gpu_;
};

template <class Make>
KernelWorkload Work(std::string name, Bounds bounds, Make make) {
  const auto prepare = [=](GpuBackend& gpu, int64_t elements) {
    Tensors tensors(gpu);
    const Kernel kernel = make(tensors, gpu, elements);
    if (const auto* const exact = std::get_if<ExactProduct>(&kernel))
      return Prepared{kernel, tensors.bytes, tensors.largest,
                      2 * tensors.largest * exact->left.depth};
    const auto* const product = std::get_if<Product>(&kernel);
    if (product == nullptr) return Prepared{kernel, tensors.bytes, tensors.largest};
    const int64_t multiply_adds = product->rows * product->columns * product->depth;
    return Prepared{kernel, tensors.bytes, multiply_adds, 2 * multiply_adds};
  };
  return {std::move(name), prepare, bounds};
}

KernelWorkload Scattered(KernelWorkload workload) {
  workload.coalesced = false;
  return workload;
}

struct Softmax {
  int64_t classes;
  int64_t inner = 1;
  DType type = DType::kFloat32;
  bool gradient = true;
  bool probabilities = false;
  float smoothing = 0;
  bool weights = false;
};

KernelWorkload Work(const std::string& name, Bounds bounds, Softmax shape) {
  return Work("Cross entropy, " + name, bounds, [=](Tensors& t, GpuBackend&, int64_t elements) {
    const int64_t outer = CeilDiv(elements, shape.classes * shape.inner);
    const int64_t rows = outer * shape.inner;
    const int64_t count = rows * shape.classes;
    return CrossEntropy{.logits = t.In(count, shape.type),
                        .outer = outer,
                        .classes = shape.classes,
                        .inner = shape.inner,
                        .targets = shape.probabilities ? nullptr : t.Below(shape.classes, rows),
                        .probabilities = shape.probabilities ? t.In(count) : FloatsIn{},
                        .class_weights = shape.weights ? t.In(shape.classes) : FloatsIn{},
                        .ignore_index = -100,
                        .smoothing = shape.smoothing,
                        .upstream = {t.In(1)},
                        .losses = t.Floats(rows),
                        .correct = shape.probabilities ? nullptr : t.Steps(1),
                        .grad_logits = shape.gradient ? t.Out(count, shape.type) : FloatsOut{}};
  });
}

KernelWorkload Elementwise(const std::string& name, Formula formula, DType type) {
  return Work(name, {kOnePass}, [=](Tensors& t, GpuBackend&, int64_t count) {
    return ElementwiseLoss{.formula = formula,
                           .input = t.In(count, type),
                           .target = t.In(count, type),
                           .count = count,
                           .upstream = {t.In(1)},
                           .tile_sums = t.Floats(count / kTile),
                           .grad_input = t.Out(count, type),
                           .first_bad = t.Int64s({kNoneBad})};
  });
}

KernelWorkload Triplets(const std::string& name, Bounds bounds, int64_t width) {
  return Work(name, bounds, [=](Tensors& t, GpuBackend&, int64_t elements) {
    const int64_t rows = elements / width;
    return RowLoss{.formula = RowFormula::kTriplet,
                   .inputs = {t.In(rows * width), t.In(rows * width), t.In(rows * width)},
                   .rows = rows,
                   .width = width,
                   .upstream = {t.In(1)},
                   .losses = t.Floats(rows),
                   .gradients = {t.Out(rows * width)}};
  });
}

enum class HeadStep : uint8_t { kSummarize, kGradient };

KernelWorkload OverBlock(const std::string& name, Bounds bounds, HeadFormula formula, HeadStep step,
                         bool deferred = false) {
  return Work(name, bounds, [=](Tensors& t, GpuBackend&, int64_t elements) -> Kernel {
    const int64_t rows = elements / kBlock;
    const bool has_teacher = formula == HeadFormula::kKlDiv || formula == HeadFormula::kMixture;
    const bool needs_softmaxes = formula == HeadFormula::kMixture && step == HeadStep::kSummarize;
    const HeadLoss loss = {
        .formula = formula,
        .rows = rows,
        .classes = kBlock,
        .targets = has_teacher ? nullptr : t.Below(kBlock, rows),
        .teacher_share = 0.5,
        .student_share = 0.5,
        .softmaxes =
            needs_softmaxes ? t.Floats(rows * SizesOf(HeadFormula::kKlDiv).normalizer) : nullptr};
    float* const student = t.Floats(elements);
    float* const teacher = has_teacher ? t.Floats(elements) : nullptr;
    const DeferredSteps steps =
        deferred ? DeferredSteps{t.Floats(rows), t.Floats(kBlock), t.In(kBlock)} : DeferredSteps{};
    if (step == HeadStep::kSummarize) {
      return SummarizeBlock{.loss = loss,
                            .logits = {student, teacher},
                            .summaries = t.Floats(rows * SizesOf(formula).summary),
                            .steps = {steps}};
    }
    t.bytes += elements * int64_t{sizeof(float)};  // The gradient replaces the logits.
    return BlockGradient{.loss = loss,
                         .logits = {student, teacher},
                         .wanted = {true},
                         .normalizers = t.Floats(rows * SizesOf(formula).normalizer),
                         .upstream = {t.In(1)},
                         .steps = {steps}};
  });
}

KernelWorkload Capping() {
  return Work("A block's cap", {kOnePass}, [](Tensors& t, GpuBackend&, int64_t elements) {
    t.bytes += elements * int64_t{sizeof(float)};  // In place.
    return ShapeLogits{t.Floats(elements), elements / kBlock, kBlock, {}, {.cap = 30}};
  });
}

KernelWorkload Gathering(const std::string& name, int64_t width) {
  return Work(name, {kOnePass}, [=](Tensors& t, GpuBackend&, int64_t elements) {
    return Gather{t.Rows(elements / width, width), t.Out(elements / width * width)};
  });
}

KernelWorkload Multiplying(const std::string& name, Bounds bounds, int64_t rows, int64_t depth) {
  return Work(name, bounds, [=](Tensors& t, GpuBackend&, int64_t elements) {
    const int64_t columns = CeilDiv(elements / 4, depth);
    return Product{{t.In(rows * depth), depth, 1},
                   {t.In(columns * depth), 1, depth},
                   rows,
                   columns,
                   depth,
                   {},
                   1,
                   t.Out(rows * columns)};
  });
}

constexpr int64_t kWidth = 128;
constexpr int64_t kBagLength = 16;

KernelWorkload Bagging(const std::string& name, Bounds bounds, int64_t width) {
  return Work(name, bounds, [=](Tensors& t, GpuBackend&, int64_t elements) {
    const int64_t bags = elements / width / kBagLength;
    return Bag{.lookup = t.Rows(bags * kBagLength, width),
               .bags = bags,
               .bounds = t.Steps(bags + 1, kBagLength),
               .out = t.Out(bags * width)};
  });
}

KernelWorkload TableGradient(const std::string& name, Bounds bounds, int64_t width) {
  return Work(name, bounds, [=](Tensors& t, GpuBackend& gpu, int64_t elements) {
    const int64_t count = elements / width;
    const Lookup lookup = {{}, width, t.Below(count, count), count};
    const SortByRow sort = {lookup.rows, count, count, t.Steps(count), Tensors(gpu).Steps(count)};
    gpu.Run(sort);
    t.bytes += t.distinct * width * int64_t{sizeof(float)};
    return SegmentSum{.lookup = lookup,
                      .order = sort.order,
                      .upstream = t.In(elements),
                      .out = Tensors(gpu).Out(elements)};
  });
}

Rounded RoomToRound(GpuBackend& gpu, int64_t lines, int64_t depth) {
  Rounded rounded = {.lines = lines, .depth = depth};
  rounded.integers = reinterpret_cast<uint16_t*>(gpu.Allocate(2 * rounded.slice_size()));
  rounded.steps = reinterpret_cast<float*>(gpu.Allocate(lines * sizeof(float)));
  return rounded;
}

// Float32 is a gradient here, and so is dithered.
KernelWorkload Rounding(std::string name, Bounds bounds, bool is_along, DType type) {
  return Work(std::move(name), bounds, [=](Tensors& t, GpuBackend& gpu, int64_t n) {
    const int64_t lines = n / kExactSegment;
    t.bytes += n * int64_t{sizeof(uint16_t)};
    return RoundLines{.in = {t.In(n, type), is_along ? kExactSegment : 1, is_along ? 1 : lines},
                      .out = RoomToRound(gpu, lines, kExactSegment),
                      .dithers = type == DType::kFloat32};
  });
}

// The simulator counts only the scaling of the library's sums.
KernelWorkload MultiplyingExactly(std::string name, Bounds bounds) {
  return Work(std::move(name), bounds, [=](Tensors& t, GpuBackend& gpu, int64_t n) {
    const auto operand = [&](int64_t lines) {
      const Rounded rounded = RoomToRound(gpu, lines, kExactSegment);
      gpu.Run(RoundLines{{Tensors(gpu).In(kExactSegment), 0, 1}, rounded});
      return rounded;
    };
    const int64_t columns = std::min<int64_t>(n / kTile, kBlock);
    const ExactProduct product = {.left = operand(n / columns),
                                  .right = operand(columns),
                                  .out = t.Out(n),
                                  .out_stride = columns};
    gpu.Run(product);  // The first also tests its algorithm.
    return product;
  });
}

std::vector<KernelWorkload> Lookups() {
  return {
      Gathering("Gather, 16 wide", 16),
      Gathering("Gather, 128 wide", kWidth),
      Scattered(Gathering("Gather, 50,257 wide", 50'257)),
      Scattered(Bagging("Bags of 16, 16 wide", {kOnePass}, 16)),
      Bagging("Bags of 16, 128 wide", {kOnePass}, kWidth),
      TableGradient("Table gradient, 16 wide", {}, 16),
      TableGradient("Table gradient, 128 wide", {kOnePass}, kWidth),
      // The upstream row is looked up too, through the position's bag.
      Work("Sample weights' gradient, 128 wide", {kOnePass, 82},
           [](Tensors& t, GpuBackend&, int64_t elements) {
             const int64_t count = elements / kWidth;
             return LookupDots{t.Rows(count, kWidth), t.Steps(count, 1, kBagLength), t.In(elements),
                               t.Out(count)};
           }),
  };
}

// Each array but the gradient is read and written. With `every` above 1, one row in that many is.
KernelWorkload Updating(const std::string& name, Bounds bounds, UpdateRule rule, int64_t every) {
  return Work(name, bounds, [=](Tensors& t, GpuBackend& gpu, int64_t elements) {
    const int64_t count = elements / kWidth / every;
    const auto state = [&](int64_t width) {
      t.bytes += 2 * count * width * int64_t{sizeof(float)};
      return Tensors(gpu).Floats(count * every * width);
    };
    return Update{.rule = rule,
                  .rates = {.rate = 1e-3F, .epsilon = 1e-8F},
                  .gradient = t.Floats(count * kWidth),
                  .rows = every > 1 ? t.Steps(count, every) : nullptr,
                  .count = count,
                  .width = kWidth,
                  .weights = {state(kWidth)},
                  .first = rule == UpdateRule::kAdamW ? state(kWidth) : nullptr,
                  .second = state(rule == UpdateRule::kRowwiseAdagrad ? 1 : kWidth)};
  });
}

std::vector<KernelWorkload> Training() {
  return {
      Updating("AdamW", {kOnePass}, UpdateRule::kAdamW, 1),
      Updating("Adagrad, every fourth row", {kOnePass}, UpdateRule::kAdagrad, 4),
      Updating("Row-wise Adagrad, every fourth row", {.launches = 2}, UpdateRule::kRowwiseAdagrad,
               4),
      Work("Sum of gradients", {kOnePass},
           [](Tensors& t, GpuBackend&, int64_t elements) {
             t.bytes += elements * int64_t{sizeof(float)};
             return AddRows{t.Floats(elements), nullptr, elements / kWidth, kWidth,
                            t.Floats(elements)};
           }),
      Work("Distinct rows", {.launches = 5},
           [](Tensors& t, GpuBackend&, int64_t elements) {
             const int64_t n = elements / 16;
             return DistinctRows{
                 {{}, 0, t.Steps(n, 1), n}, t.Steps(n, 1), t.Steps(n + 1), t.Steps(n), t.Steps(1)};
           }),
  };
}

std::vector<KernelWorkload> Helpers() {
  const auto over = [](const char* name, int64_t divisor, auto make, Bounds bounds = {}) {
    return Work(name, bounds, [=](Tensors& t, GpuBackend& gpu, int64_t elements) {
      return make(t, gpu, elements / divisor);
    });
  };
  return {
      over("Fill", 1,
           [](Tensors& t, GpuBackend&, int64_t n) { return Fill{t.Out(n).data, n, 4, 0}; }),
      over("Normal samples", 1,
           [](Tensors& t, GpuBackend&, int64_t n) {
             return Generate{t.Out(n), n, Distribution::kNormal};
           }),
      over("Index check", 16,
           [](Tensors& t, GpuBackend&, int64_t n) {
             return WidenIndices{{t.Steps(n)}, n, 0, false, 0, t.Steps(n), t.Steps(1)};
           }),
      over("Offset check", 16,
           [](Tensors& t, GpuBackend&, int64_t n) {
             return OffsetsToBounds{{t.Steps(n, 1)}, n, n, n, t.Steps(n + 1), t.Steps(1)};
           }),
      over("Scan", 16,
           [](Tensors& t, GpuBackend&, int64_t n) {
             return Scan{{t.Below(9, n)}, n, INT64_MAX, false, t.Steps(n + 1), t.Steps(1)};
           },
           {.launches = 3}),
      over("Sort, 1M rows", 16,
           [](Tensors& t, GpuBackend& gpu, int64_t n) {
             return SortByRow{t.Below(1 << 20, n), n, 1 << 20, t.Steps(n), Tensors(gpu).Steps(n)};
           },
           {0, 305, 9}),
      over("Target weights", 16,
           [](Tensors& t, GpuBackend&, int64_t n) {
             return TargetWeights{t.Below(9, n), n, -100, t.In(9), t.Floats(n)};
           }),
      over("Copied rows, 768 wide", 768,
           [](Tensors& t, GpuBackend&, int64_t n) {
             return CopyRows{t.In(n * 768), 768, n, 768, t.Out(n * 768), 768, t.Steps(n)};
           }),
      over(
          "nll_loss", 64,
          [](Tensors& t, GpuBackend& gpu, int64_t n) {
            t.bytes += 2 * n *
                       int64_t{sizeof(float)};  // One element of each row is read, and one written.
            return PickedLoss{
                Tensors(gpu).In(n * 64), n, 64, 1, t.Below(64, n), {}, -100, {t.In(1)}, t.Floats(n),
                Tensors(gpu).Out(n * 64)};
          }),
      over("Squared distances of 64 rows", 64 * 64,
           [](Tensors& t, GpuBackend&, int64_t n) {
             const FloatsIn rows = t.In(64 * n);
             return RowLoss{.formula = RowFormula::kSquaredDistance,
                            .inputs = {rows, rows},
                            .rows = 64 * 64,
                            .width = n,
                            .pairs_of = 64,
                            .losses = t.Floats(64 * 64)};
           },
           {0, 2900}),
      over("Hardest triplets of 512 rows", 1,
           [](Tensors& t, GpuBackend&, int64_t) {
             return HardestTriplets{
                 t.Floats(512 * 512), {t.Below(9, 512)}, 512, t.Steps(3 * 512), t.Steps(1)};
           }),
      over("Tile sums", 1,
           [](Tensors& t, GpuBackend&, int64_t n) {
             return SumTiles{t.In(n), n, t.Floats(n / kTile)};
           },
           {0, 5.5}),
      over("Tree of sums", kTile,
           [](Tensors& t, GpuBackend&, int64_t n) { return SumTree{t.Floats(n), n, t.Floats(1)}; }),
      over("Average", 1,
           [](Tensors& t, GpuBackend&, int64_t) {
             return Average{t.In(1), t.Floats(1), t.Floats(1)};
           }),
  };
}

}  // namespace

std::vector<KernelWorkload> KernelWorkloads() {
  std::vector<KernelWorkload> workloads = {
      Elementwise("kl_div", Formula::kKlDiv, DType::kFloat32),
      Elementwise("kl_div, log target, bfloat16", Formula::kKlDivLogTarget, DType::kBfloat16),
      Elementwise("binary_cross_entropy_with_logits", Formula::kBinaryCrossEntropy,
                  DType::kFloat32),
      Elementwise("mse_loss", Formula::kSquaredError, DType::kFloat32),
      Elementwise("l1_loss", Formula::kAbsoluteError, DType::kFloat32),
      Elementwise("huber_loss", Formula::kHuber, DType::kFloat32),
      Triplets("Triplets, 512 wide", {kOnePass, 68}, 512),
      Work("10 classes", {kOnePass, 115}, Softmax{10}),
      Work("21 classes of an image", {kOnePass, 74}, Softmax{21, 4096}),
      Work("100 classes, probabilities", {kOnePass, 120},
           Softmax{.classes = 100, .probabilities = true}),
      Scattered(Work("150 classes of an image", {kOnePass, 73}, Softmax{150, 4096})),
      Work("1,001 classes", {kOnePass, 44}, Softmax{1001}),
      Work("1,001 classes, float16", {kOnePass, 52}, Softmax{1001, 1, DType::kFloat16}),
      Work("8,192 classes", {kOnePass, 31}, Softmax{8192}),
      Work("8,191 classes, bfloat16, no gradient", {kOnePass, 26},
           Softmax{8191, 1, DType::kBfloat16, false}),
      Work("8,192 classes, smoothing and weights", {kOnePass, 66},
           Softmax{.classes = 8192, .smoothing = 0.1F, .weights = true}),
      Work("50,257 classes", {1.25, 36}, Softmax{50'257}),
      Work("50,257 classes, bfloat16", {1.25, 40}, Softmax{50'257, 1, DType::kBfloat16}),
      Work("50,257 classes, no gradient", {kReadOnce, 24},
           Softmax{.classes = 50'257, .gradient = false}),
      Work("50,257 classes, probabilities", {1.6, 65},
           Softmax{.classes = 50'257, .probabilities = true}),
      Work("50,257 classes, smoothing, no gradient", {kReadOnce, 37},
           Softmax{.classes = 50'257, .gradient = false, .smoothing = 0.1F}),
      Work("50,257 classes, smoothing and weights", {0, 80},
           Softmax{.classes = 50'257, .smoothing = 0.1F, .weights = true}),
      Work("50,257 classes, probabilities and weights", {0, 80},
           Softmax{.classes = 50'257, .probabilities = true, .weights = true}),
      Work("3,000,001 classes, no gradient", {kReadOnce, 23},
           Softmax{.classes = 3'000'001, .gradient = false}),
      OverBlock("A block's summary, cross entropy", {kOnePass, 31}, HeadFormula::kCrossEntropy,
                HeadStep::kSummarize),
      OverBlock("A block's gradient, cross entropy", {kOnePass, 33}, HeadFormula::kCrossEntropy,
                HeadStep::kGradient),
      OverBlock("A block's summary, cross entropy of exact sums", {1.3, 37},
                HeadFormula::kCrossEntropy, HeadStep::kSummarize, true),
      OverBlock("A block's gradient, cross entropy of exact sums", {1.2, 40},
                HeadFormula::kCrossEntropy, HeadStep::kGradient, true),
      OverBlock("A block's summary, divergence", {kOnePass, 63}, HeadFormula::kKlDiv,
                HeadStep::kSummarize),
      OverBlock("A block's gradient, divergence", {kOnePass, 62}, HeadFormula::kKlDiv,
                HeadStep::kGradient),
      OverBlock("A block's summary, log-probabilities", {kOnePass}, HeadFormula::kLogProbs,
                HeadStep::kSummarize),
      OverBlock("A block's gradient, log-probabilities", {kOnePass}, HeadFormula::kLogProbs,
                HeadStep::kGradient),
      OverBlock("A block's summary, mixture", {kOnePass}, HeadFormula::kMixture,
                HeadStep::kSummarize),
      OverBlock("A block's gradient, mixture", {kOnePass}, HeadFormula::kMixture,
                HeadStep::kGradient),
      Capping(),
      Multiplying("Product, 512 rows, 768 deep", {0, 1.7}, 512, 768),
      Multiplying("Product, 512 rows, 3,072 deep", {0, 1.9, 2}, 512, 3072),
      Multiplying("Product, 4,224 rows, 1,024 deep", {0, 1.25}, 4224, 1024),
      Multiplying("Product, 8 rows, 768 deep", {0, 7}, 8, 768),
      Multiplying("Product, 8 rows, 50,257 deep", {0, 45, 2}, 8, 50'257),
      Rounding("Rounding a gradient's rows", {kOnePass, 46}, true, DType::kFloat32),
      Scattered(Rounding("Rounding a gradient's columns", {kOnePass, 49}, false, DType::kFloat32)),
      Rounding("Rounding rows, bfloat16", {kOnePass, 42}, true, DType::kBfloat16),
      Scattered(Rounding("Rounding columns, bfloat16", {kOnePass, 45}, false, DType::kBfloat16)),
      MultiplyingExactly("Exact product, 4,096 deep", {2.1, 19, 2}),
  };
  for (const auto& more : {Lookups(), Training(), Helpers()})
    workloads.insert(workloads.end(), more.begin(), more.end());
  return workloads;
}

}  // namespace lossd::kernels
