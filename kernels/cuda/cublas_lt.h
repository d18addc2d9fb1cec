// The part of cuBLASLt's interface that lossd uses. The library is loaded at run time, and its
// headers come only with its 500 MB, so a build needs neither. The simulator's stand-in holds these
// against the real headers where they are installed.

#ifndef LOSSD_KERNELS_CUDA_CUBLAS_LT_H_
#define LOSSD_KERNELS_CUDA_CUBLAS_LT_H_

#include <cuda_runtime_api.h>
#include <library_types.h>

#include <array>
#include <cstdint>

namespace lossd::kernels::cuda::lt {

inline constexpr char kLibrary[] = "libcublasLt.so.13";

using Status = int;
inline constexpr Status kSuccess = 0;

inline constexpr int kComputeInFloat32 = 68;
inline constexpr int kTransposeOfA = 3;    // An attribute of an operation,
inline constexpr int32_t kTransposed = 1;  // and its value.

// Attributes of a preference.
inline constexpr int kMostWorkspaceBytes = 1;
inline constexpr int kSplitsOfDepth = 3;  // A mask of the ways to add the parts.
inline constexpr int kAlignmentOfA = 5;   // Those of B, C and D follow.

using Algorithm = std::array<uint64_t, 8>;

struct Suggestion {
  Algorithm algorithm;
  size_t workspace_bytes;
  Status state;
  float waves;
  int reserved[4];
};

using Object = void*;  // A handle, an operation, a layout or a preference.

using GetVersion = size_t();
using Create = Status(Object* object);
using Destroy = Status(Object object);
using CreateOperation = Status(Object* operation, int compute_type, cudaDataType scale_type);
using CreateLayout = Status(Object* layout, cudaDataType type, uint64_t rows, uint64_t columns,
                            int64_t column_stride);
using SetAttribute = Status(Object object, int attribute, const void* value, size_t size);
using Suggest = Status(Object handle, Object operation, Object a, Object b, Object c, Object d,
                       Object preference, int most, Suggestion* suggestions, int* count);
using Matmul = Status(Object handle, Object operation, const void* alpha, const void* a,
                      Object a_layout, const void* b, Object b_layout, const void* beta,
                      const void* c, Object c_layout, void* d, Object d_layout,
                      const Algorithm* algorithm, void* workspace, size_t workspace_bytes,
                      cudaStream_t stream);

}  // namespace lossd::kernels::cuda::lt

#endif  // LOSSD_KERNELS_CUDA_CUBLAS_LT_H_
