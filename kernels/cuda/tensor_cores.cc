#include "kernels/cuda/tensor_cores.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "kernels/cuda/hard_sums.h"
#include "kernels/cuda/launch.h"

namespace lossd::kernels::cuda {
namespace {

using Owned = std::unique_ptr<void, lt::Destroy*>;

uint32_t AlignmentOfSums(const IntegerProduct& product) {
  const auto offsets = reinterpret_cast<uintptr_t>(product.sums) |
                       static_cast<uintptr_t>(product.columns) * sizeof(float);
  return offsets % 16 == 0 ? 16 : sizeof(float);
}

IntegerProduct TestProduct(void* memory, int64_t depth) {
  auto* const hard = static_cast<HardSums*>(memory);
  return {.left = hard->lines,
          .right = hard->lines,
          .rows = HardSums::kLines,
          .columns = HardSums::kLines,
          .depth = depth,
          .sums = hard->sums};
}

}  // namespace

// The library's matrices are in columns, so it computes the transpose: D = A^T B, with A the right
// operand and B the left. That is also the form which it has most kernels for.
class TensorCores::Layouts {
 public:
  Layouts(const Functions& lt, const IntegerProduct& product)
      : a(Make(lt, CUDA_R_16F, product.depth, product.columns, product.depth)),
        b(Make(lt, CUDA_R_16F, product.depth, product.rows, product.depth)),
        d(Make(lt, CUDA_R_32F, product.columns, product.rows, product.columns)) {}

  bool ok() const { return a != nullptr && b != nullptr && d != nullptr; }

  const Owned a;
  const Owned b;
  const Owned d;

 private:
  static Owned Make(const Functions& lt, cudaDataType type, int64_t rows, int64_t columns,
                    int64_t stride) {
    lt::Object layout = nullptr;
    const bool made = lt.create_layout(&layout, type, rows, columns, stride) == lt::kSuccess;
    return {made ? layout : nullptr, lt.destroy_layout};
  }
};

// What a failed GPU holds goes with the process.
TensorCores::~TensorCores() {
  if (operation_ != nullptr) lt_.destroy_operation(operation_);
  if (handle_ != nullptr) lt_.destroy(handle_);
  if (workspace_ == nullptr) return;
  cudaFreeAsync(workspace_, stream_);
  cudaStreamSynchronize(stream_);
  if (pinned_test_ != nullptr) cudaFreeHost(pinned_test_);
}

bool TensorCores::Load() {
  // It stays loaded, as CUDA's own libraries expect to.
  void* const loaded = dlopen(lt::kLibrary, RTLD_NOW | RTLD_LOCAL);
  bool complete = loaded != nullptr;
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    if (complete) function = reinterpret_cast<Function*>(dlsym(loaded, name));
    complete = function != nullptr;
  };
  find(lt_.version, "cublasLtGetVersion");
  find(lt_.create, "cublasLtCreate");
  find(lt_.destroy, "cublasLtDestroy");
  find(lt_.create_operation, "cublasLtMatmulDescCreate");
  find(lt_.set_operation, "cublasLtMatmulDescSetAttribute");
  find(lt_.destroy_operation, "cublasLtMatmulDescDestroy");
  find(lt_.create_layout, "cublasLtMatrixLayoutCreate");
  find(lt_.destroy_layout, "cublasLtMatrixLayoutDestroy");
  find(lt_.create_preference, "cublasLtMatmulPreferenceCreate");
  find(lt_.set_preference, "cublasLtMatmulPreferenceSetAttribute");
  find(lt_.destroy_preference, "cublasLtMatmulPreferenceDestroy");
  find(lt_.suggest, "cublasLtMatmulAlgoGetHeuristic");
  find(lt_.matmul, "cublasLtMatmul");
  return complete;
}

cudaError_t TensorCores::Start(cudaStream_t stream, int ordinal) {
  stream_ = stream;
  why_not_ = "libcublasLt.so.13 cannot be loaded";
  if (!Load()) return cudaSuccess;
  why_not_ = "cuBLASLt does not start";
  if (lt_.create(&handle_) != lt::kSuccess ||
      lt_.create_operation(&operation_, lt::kComputeInFloat32, CUDA_R_32F) != lt::kSuccess ||
      lt_.set_operation(operation_, lt::kTransposeOfA, &lt::kTransposed, sizeof lt::kTransposed) !=
          lt::kSuccess) {
    return cudaSuccess;
  }
  cudaDeviceProp properties = {};
  LOSSD_CUDA_TRY(cudaGetDeviceProperties(&properties, ordinal));
  workspace_bytes_ = properties.major >= 9 ? 32 << 20 : 4 << 20;  // As NVIDIA advises.
  LOSSD_CUDA_TRY(PrepareTest());

  why_not_ = nullptr;
  std::optional<lt::Algorithm> chosen;
  LOSSD_CUDA_TRY(Choose(TestProduct(test_, kExactSegment), chosen));
  if (!chosen && IsInUse()) why_not_ = "cuBLASLt has no algorithm for this GPU";
  return cudaSuccess;
}

std::string TensorCores::Description() const {
  if (const char* const why_not = why_not_) return std::string("no tensor cores (") + why_not + ")";
  const size_t version = lt_.version();
  return "tensor cores by cuBLASLt " + std::to_string(version / 10000) + "." +
         std::to_string(version / 100 % 100) +
         (declined_ == 0 ? "" : " (which has declined " + std::to_string(declined_) + " products)");
}

cudaError_t TensorCores::PrepareTest() {
  LOSSD_CUDA_TRY(cudaMallocAsync(&workspace_, workspace_bytes_ + sizeof(HardSums), stream_));
  test_ = static_cast<std::byte*>(workspace_) + workspace_bytes_;
  return cudaHostAlloc(&pinned_test_, sizeof(HardSums), cudaHostAllocDefault);
}

// An algorithm that cannot run the test is left out, but does not count against the library.
cudaError_t TensorCores::Test(const lt::Algorithm& algorithm, int64_t depth, bool& passes) {
  if (const auto known = tested_.find({algorithm, depth}); known != tested_.end()) {
    passes = known->second;
    return cudaSuccess;
  }
  HardSums& staged = *static_cast<HardSums*>(pinned_test_);
  staged.Make(depth);
  const std::vector<float> right(std::begin(staged.sums), std::end(staged.sums));
  std::memset(staged.sums, 0xff, sizeof staged.sums);  // NaNs, which it must not read or leave.
  const IntegerProduct product = TestProduct(test_, depth);
  LOSSD_CUDA_TRY(cudaMemcpyAsync(test_, &staged, sizeof staged, cudaMemcpyHostToDevice, stream_));
  const bool ran = Queue(product, algorithm);
  LOSSD_CUDA_TRY(cudaMemcpyAsync(staged.sums, product.sums, sizeof staged.sums,
                                 cudaMemcpyDeviceToHost, stream_));
  LOSSD_CUDA_TRY(cudaStreamSynchronize(stream_));
  passes = tested_[{algorithm, depth}] = std::ranges::equal(staged.sums, right);
  if (ran && !passes) why_not_ = "cuBLASLt failed the self-test: its sums are not exact";
  return cudaSuccess;
}

cudaError_t TensorCores::Choose(const IntegerProduct& product,
                                std::optional<lt::Algorithm>& chosen) {
  const Layouts layouts(lt_, product);
  lt::Object preference = nullptr;
  if (!layouts.ok() || lt_.create_preference(&preference) != lt::kSuccess) return cudaSuccess;
  const Owned owned(preference, lt_.destroy_preference);
  const auto prefer = [&](int attribute, auto value) {
    return lt_.set_preference(preference, attribute, &value, sizeof value) == lt::kSuccess;
  };
  lt::Suggestion suggestions[4] = {};
  int count = 0;
  // The depth is too short to gain from being split, and some splits are reported to drop its end.
  const bool suggested = prefer(lt::kSplitsOfDepth, uint32_t{0}) &&
                         prefer(lt::kMostWorkspaceBytes, uint64_t{workspace_bytes_}) &&
                         prefer(lt::kAlignmentOfA, uint32_t{16}) &&
                         prefer(lt::kAlignmentOfA + 1, uint32_t{16}) &&
                         prefer(lt::kAlignmentOfA + 2, AlignmentOfSums(product)) &&
                         prefer(lt::kAlignmentOfA + 3, AlignmentOfSums(product)) &&
                         lt_.suggest(handle_, operation_, layouts.a.get(), layouts.b.get(),
                                     layouts.d.get(), layouts.d.get(), preference,
                                     std::size(suggestions), suggestions, &count) == lt::kSuccess;
  for (const lt::Suggestion& suggestion : std::span(suggestions, suggested ? count : 0)) {
    bool passes = false;
    if (suggestion.state == lt::kSuccess)
      LOSSD_CUDA_TRY(Test(suggestion.algorithm, product.depth, passes));
    if (passes) chosen = suggestion.algorithm;
    if (passes || !IsInUse()) break;
  }
  return cudaSuccess;
}

bool TensorCores::Queue(const IntegerProduct& product, const lt::Algorithm& algorithm) {
  const Layouts layouts(lt_, product);
  const float one = 1;
  const float zero = 0;
  return layouts.ok() && lt_.matmul(handle_, operation_, &one, product.right, layouts.a.get(),
                                    product.left, layouts.b.get(), &zero, product.sums,
                                    layouts.d.get(), product.sums, layouts.d.get(), &algorithm,
                                    workspace_, workspace_bytes_, stream_) == lt::kSuccess;
}

cudaError_t TensorCores::Multiply(const IntegerProduct& product, bool& is_queued) {
  constexpr size_t kMostShapes = 4096;
  is_queued = false;
  if (!IsInUse() || product.depth == 0) return cudaSuccess;
  const std::array<int64_t, 4> shape = {product.rows, product.columns, product.depth,
                                        AlignmentOfSums(product)};
  auto found = chosen_.find(shape);
  if (found == chosen_.end()) {
    std::optional<lt::Algorithm> chosen;
    LOSSD_CUDA_TRY(Choose(product, chosen));
    if (chosen_.size() == kMostShapes) chosen_.clear();
    found = chosen_.emplace(shape, chosen).first;
  }
  is_queued = found->second && Queue(product, *found->second);
  if (!is_queued) ++declined_;
  return cudaSuccess;
}

}  // namespace lossd::kernels::cuda
