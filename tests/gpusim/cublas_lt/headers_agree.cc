// Holds lossd's declarations against NVIDIA's.

#include <cublasLt.h>

#include <cstddef>

#include "kernels/cuda/cublas_lt.h"

namespace lossd::kernels::cuda::lt {

static_assert(kSuccess == CUBLAS_STATUS_SUCCESS && sizeof(Status) == sizeof(cublasStatus_t));
static_assert(kComputeInFloat32 == CUBLAS_COMPUTE_32F);
static_assert(kTransposeOfA == CUBLASLT_MATMUL_DESC_TRANSA && kTransposed == CUBLAS_OP_T);
static_assert(kMostWorkspaceBytes == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
static_assert(kSplitsOfDepth == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK &&
              CUBLASLT_REDUCTION_SCHEME_NONE == 0);
static_assert(kAlignmentOfA == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES &&
              kAlignmentOfA + 1 == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES &&
              kAlignmentOfA + 2 == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES &&
              kAlignmentOfA + 3 == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
static_assert(sizeof(Algorithm) == sizeof(cublasLtMatmulAlgo_t));
static_assert(sizeof(Suggestion) == sizeof(cublasLtMatmulHeuristicResult_t) &&
              offsetof(Suggestion, state) == offsetof(cublasLtMatmulHeuristicResult_t, state));

}  // namespace lossd::kernels::cuda::lt
