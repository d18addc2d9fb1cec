// A stand-in for cuBLASLt, which takes only what lossd may ask of it: D = A^T B, of float16
// integers into float32, with sums that no order could round. Anything else is a sticky error.
//
// It suggests one algorithm for many rows, one for few, and one for results that are not aligned.

#include "kernels/cuda/cublas_lt.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <span>
#include <vector>

#include "tests/gpusim/control.h"

namespace {

namespace lt = lossd::kernels::cuda::lt;

constexpr lt::Status kNotInitialized = 1;
constexpr lt::Status kInvalidValue = 7;
constexpr lt::Status kExecutionFailed = 13;
constexpr lt::Status kNotSupported = 15;

enum Kind : uint8_t { kManyRows = 1, kFewRows, kUnaligned };

using Attributes = std::map<int, uint64_t>;

struct Layout {
  size_t Bytes() const { return ((columns - 1) * stride + rows) * (type == CUDA_R_16F ? 2 : 4); }

  cudaDataType type;
  uint64_t rows;
  uint64_t columns;
  int64_t stride;
};

const Layout& LayoutOf(lt::Object layout) { return *static_cast<const Layout*>(layout); }

bool Suffers(const char* fault) { return gpusim::FindControl()->suffers(fault); }

bool IsAligned(const void* address, size_t alignment) {
  return reinterpret_cast<uintptr_t>(address) % alignment == 0;
}

bool IsAllowed(lt::Object operation, const Layout& a, const Layout& b, const Layout& d) {
  return *static_cast<Attributes*>(operation) == Attributes{{lt::kTransposeOfA, lt::kTransposed}} &&
         a.type == CUDA_R_16F && b.type == CUDA_R_16F && d.type == CUDA_R_32F && a.rows == b.rows &&
         d.rows == a.columns && d.columns == b.columns && a.stride % 8 == 0 && b.stride % 8 == 0;
}

// An operand's columns, one after another.
struct Integers {
  Integers(const std::byte* bytes, const Layout& layout) : depth(layout.rows) {
    values.resize(layout.columns * depth);
    for (uint64_t column = 0; column < layout.columns; ++column) {
      const auto* const halves = reinterpret_cast<const _Float16*>(bytes) + column * layout.stride;
      int64_t squares = 0;
      for (uint64_t k = 0; k < depth; ++k) {
        const float value = halves[k];
        const auto integer = static_cast<int16_t>(std::fabs(value) <= 4096 ? value : 0);
        are_whole &= static_cast<float>(integer) == value;
        values[column * depth + k] = integer;
        squares += int64_t{integer} * integer;
      }
      longest = std::max(longest, std::sqrt(static_cast<double>(squares)));
    }
  }

  const int16_t* operator[](uint64_t column) const { return &values[column * depth]; }

  uint64_t depth;
  std::vector<int16_t> values;
  double longest = 0;
  bool are_whole = true;
};

// A tensor core that keeps one bit too few: it aligns each term to the largest so far.
int LossyDot(const int16_t* a, const int16_t* b, uint64_t depth) {
  int sum = 0;
  for (uint64_t k = 0; k < depth; ++k) {
    const int term = a[k] * b[k];
    sum += std::abs(sum) < 1 << 23 ? term : term / 2 * 2;
  }
  return sum;
}

// With four columns of `a` at once, for speed.
void Multiply(const Integers& a, const Integers& b, const Layout& d, bool is_lossy, float* out) {
  for (uint64_t first = 0; first < d.rows; first += 4) {
    const auto line = [&](uint64_t n) { return a[std::min(first + n, d.rows - 1)]; };
    const int16_t* const lines[] = {line(0), line(1), line(2), line(3)};
    for (uint64_t j = 0; j < d.columns; ++j) {
      int sums[4] = {};
      const int16_t* const other = b[j];
      for (uint64_t k = 0; k < a.depth; ++k) {
        for (int n = 0; n < 4; ++n) sums[n] += lines[n][k] * other[k];
      }
      for (uint64_t n = 0; n < 4 && first + n < d.rows; ++n) {
        const int sum = is_lossy ? LossyDot(lines[n], other, a.depth) : sums[n];
        // A zero's sign is the library's to choose.
        out[j * d.stride + first + n] = sum == 0 ? -0.0F : static_cast<float>(sum);
      }
    }
  }
}

lt::Status NewAttributes(lt::Object* object) {
  *object = new Attributes;
  return lt::kSuccess;
}

lt::Status Set(lt::Object object, int attribute, const void* value, size_t size, size_t expected) {
  if (size != expected) return kInvalidValue;
  std::memcpy(&((*static_cast<Attributes*>(object))[attribute] = 0), value, size);
  return lt::kSuccess;
}

template <class T>
lt::Status Delete(lt::Object object) {
  delete static_cast<T*>(object);
  return lt::kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

size_t cublasLtGetVersion() { return 130000; }

lt::Status cublasLtCreate(lt::Object* handle) {
  return gpusim::FindControl() == nullptr || Suffers("no_library") ? kNotInitialized
                                                                   : NewAttributes(handle);
}
lt::Status cublasLtDestroy(lt::Object handle) { return Delete<Attributes>(handle); }

lt::Status cublasLtMatmulDescCreate(lt::Object* operation, int compute_type, cudaDataType scale) {
  return compute_type == lt::kComputeInFloat32 && scale == CUDA_R_32F ? NewAttributes(operation)
                                                                      : kNotSupported;
}
lt::Status cublasLtMatmulDescSetAttribute(lt::Object operation, int attribute, const void* value,
                                          size_t size) {
  return Set(operation, attribute, value, size, sizeof(int32_t));
}
lt::Status cublasLtMatmulDescDestroy(lt::Object operation) { return Delete<Attributes>(operation); }

lt::Status cublasLtMatrixLayoutCreate(lt::Object* layout, cudaDataType type, uint64_t rows,
                                      uint64_t columns, int64_t stride) {
  if (rows == 0 || columns == 0 || stride < static_cast<int64_t>(rows)) return kInvalidValue;
  *layout = new Layout{type, rows, columns, stride};
  return lt::kSuccess;
}
lt::Status cublasLtMatrixLayoutDestroy(lt::Object layout) { return Delete<Layout>(layout); }

lt::Status cublasLtMatmulPreferenceCreate(lt::Object* preference) {
  return NewAttributes(preference);
}
lt::Status cublasLtMatmulPreferenceSetAttribute(lt::Object preference, int attribute,
                                                const void* value, size_t size) {
  return Set(preference, attribute, value, size, attribute == lt::kMostWorkspaceBytes ? 8 : 4);
}
lt::Status cublasLtMatmulPreferenceDestroy(lt::Object preference) {
  return Delete<Attributes>(preference);
}

lt::Status cublasLtMatmulAlgoGetHeuristic(lt::Object /*handle*/, lt::Object operation, lt::Object a,
                                          lt::Object b, lt::Object /*c*/, lt::Object d,
                                          lt::Object preference, int /*most*/,
                                          lt::Suggestion* suggestions, int* count) {
  if (!IsAllowed(operation, LayoutOf(a), LayoutOf(b), LayoutOf(d))) return kNotSupported;
  Attributes& preferred = *static_cast<Attributes*>(preference);
  const Kind by_rows = LayoutOf(d).columns < 128 ? kFewRows : kManyRows;
  suggestions[0] = {.algorithm = {preferred[lt::kAlignmentOfA + 3] < 16 ? kUnaligned : by_rows},
                    .workspace_bytes = preferred[lt::kMostWorkspaceBytes]};
  *count = 1;
  return lt::kSuccess;
}

lt::Status cublasLtMatmul(lt::Object /*handle*/, lt::Object operation, const void* alpha,
                          const void* a, lt::Object a_layout, const void* b, lt::Object b_layout,
                          const void* beta, const void* /*c*/, lt::Object /*c_layout*/, void* d,
                          lt::Object d_layout, const lt::Algorithm* algorithm, void* workspace,
                          size_t workspace_bytes, cudaStream_t stream) {
  if (Suffers("library_refuses")) return kExecutionFailed;
  const uint64_t kind = (*algorithm)[0];
  const bool is_lossy = Suffers("inexact_library") ||
                        (LayoutOf(a_layout).rows % 64 != 0 && LayoutOf(a_layout).rows > 2048 &&
                         Suffers("inexact_depth")) ||
                        (kind == kManyRows && Suffers("inexact_algorithm"));
  const bool is_allowed =
      IsAllowed(operation, LayoutOf(a_layout), LayoutOf(b_layout), LayoutOf(d_layout)) &&
      *static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0 &&
      IsAligned(a, 16) && IsAligned(b, 16) && IsAligned(workspace, 256) &&
      (kind == kUnaligned || (IsAligned(d, 16) && LayoutOf(d_layout).stride % 4 == 0));
  const auto work = [=, of_a = LayoutOf(a_layout), of_b = LayoutOf(b_layout),
                     of_d = LayoutOf(d_layout)](const gpusim::DeviceBytes& bytes) -> const char* {
    if (!is_allowed) return "cuBLASLt: that product is not a plain, aligned one of float16";
    bytes(workspace, workspace_bytes);
    const Integers left(bytes(a, of_a.Bytes()), of_a);
    const Integers right(bytes(b, of_b.Bytes()), of_b);
    if (!left.are_whole || !right.are_whole || left.longest * right.longest >= 1 << 24)
      return "cuBLASLt: a sum might be rounded";
    Multiply(left, right, of_d, is_lossy, reinterpret_cast<float*>(bytes(d, of_d.Bytes())));
    return nullptr;
  };
  return gpusim::FindControl()->launch_on_host(stream, work) == cudaSuccess ? lt::kSuccess
                                                                            : kExecutionFailed;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
