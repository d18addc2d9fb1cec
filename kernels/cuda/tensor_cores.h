// Integer products on a GPU's tensor cores, by cuBLASLt.
//
// NVIDIA does not promise that these sums are exact. So each of the library's algorithms must get
// the hardest sums right before its first use at each depth, and one wrong sum ends all use of the
// library.

#ifndef LOSSD_KERNELS_CUDA_TENSOR_CORES_H_
#define LOSSD_KERNELS_CUDA_TENSOR_CORES_H_

#include <atomic>
#include <map>
#include <optional>
#include <string>

#include "kernels/cuda/cublas_lt.h"

namespace lossd::kernels::cuda {

// sums[i, j] = left[i] . right[j], of float16 lines as kernels/math/exact_product.h rounds them.
struct IntegerProduct {
  const uint16_t* left = nullptr;  // Both are aligned to 16 bytes.
  const uint16_t* right = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;      // A multiple of 8.
  float* sums = nullptr;  // [rows, columns].
};

// For one stream, and so for one thread at a time. That thread's device must be the stream's.
class TensorCores {
 public:
  TensorCores() = default;
  TensorCores(const TensorCores&) = delete;
  TensorCores& operator=(const TensorCores&) = delete;
  ~TensorCores();  // The stream must still be there.

  // Loads and tests the library. It is no error if that is absent, or fails.
  cudaError_t Start(cudaStream_t stream, int ordinal);

  // These three are thread-safe.
  bool IsInUse() const { return why_not_.load() == nullptr; }
  int64_t declined() const { return declined_; }  // Products that it did not queue, while in use.
  std::string Description() const;

  // If it does not queue the product, the caller must compute it. A new test costs a wait.
  cudaError_t Multiply(const IntegerProduct& product, bool& is_queued);

 private:
  struct Functions {
    lt::GetVersion* version;
    lt::Create* create;
    lt::Destroy* destroy;
    lt::CreateOperation* create_operation;
    lt::SetAttribute* set_operation;
    lt::Destroy* destroy_operation;
    lt::CreateLayout* create_layout;
    lt::Destroy* destroy_layout;
    lt::Create* create_preference;
    lt::SetAttribute* set_preference;
    lt::Destroy* destroy_preference;
    lt::Suggest* suggest;
    lt::Matmul* matmul;
  };
  class Layouts;

  bool Load();
  cudaError_t PrepareTest();
  cudaError_t Test(const lt::Algorithm& algorithm, int64_t depth, bool& passes);
  cudaError_t Choose(const IntegerProduct& product, std::optional<lt::Algorithm>& chosen);
  bool Queue(const IntegerProduct& product, const lt::Algorithm& algorithm);

  std::atomic<const char*> why_not_ = "it has not been loaded";
  std::atomic<int64_t> declined_ = 0;
  Functions lt_ = {};
  lt::Object handle_ = nullptr;
  lt::Object operation_ = nullptr;
  cudaStream_t stream_ = nullptr;
  size_t workspace_bytes_ = 0;
  void* workspace_ = nullptr;
  void* test_ = nullptr;
  void* pinned_test_ = nullptr;
  std::map<std::pair<lt::Algorithm, int64_t>, bool> tested_;
  std::map<std::array<int64_t, 4>, std::optional<lt::Algorithm>> chosen_;
};

}  // namespace lossd::kernels::cuda

#endif  // LOSSD_KERNELS_CUDA_TENSOR_CORES_H_
