set(CMAKE_UNITY_BUILD OFF)  # These include little, so nothing would be gained.

add_library(lossd_reference STATIC
  cpu/scratch.cc
  reference/cross_entropy.cc
  reference/elementwise_loss.cc
  reference/exact_product.cc
  reference/generate.cc
  reference/head_loss.cc
  reference/indices.cc
  reference/kernels.cc
  reference/logits.cc
  reference/lookup.cc
  reference/product.cc
  reference/row_loss.cc
  reference/selections.cc
  reference/sort.cc
  reference/sums.cc
  reference/update.cc)
target_include_directories(lossd_reference PUBLIC ${PROJECT_SOURCE_DIR}/common/include)

# Contraction would fuse a multiply and an add on some targets only, even those of intrinsics.
set(exact_math -ffp-contract=off -fno-fast-math -fno-math-errno)
target_compile_options(lossd_reference PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:${exact_math}>")

if(LOSSD_HAS_CUDA)
  add_library(lossd_cuda_kernels STATIC
    cuda/cross_entropy.cu
    cuda/cross_entropy_long_rows.cu
    cuda/distinct_rows.cu
    cuda/elementwise_loss.cu
    cuda/exact_product.cu
    cuda/generate.cu
    cuda/hard_sums.cc
    cuda/head_loss.cu
    cuda/indices.cu
    cuda/kept_rows.cu
    cuda/logits.cu
    cuda/lookup.cu
    cuda/outliers.cu
    cuda/product.cu
    cuda/rounding.cu
    cuda/row_loss.cu
    cuda/scan.cu
    cuda/selections.cu
    cuda/sort.cu
    cuda/sums.cu
    cuda/tensor_cores.cc
    cuda/update.cu)
  target_link_libraries(lossd_cuda_kernels PUBLIC ${CMAKE_DL_LIBS})
  target_include_directories(lossd_cuda_kernels PUBLIC ${PROJECT_SOURCE_DIR}/common/include)
  lossd_compile_as_cuda(lossd_cuda_kernels ${LOSSD_CUDA_ARCHITECTURES})
endif()

if(LOSSD_KERNELS_ONLY AND LOSSD_HAS_CUDA)
  return()
endif()

# Only x86 asks Highway's library about the processor. Elsewhere its headers are enough.
if(CMAKE_CROSSCOMPILING AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_library(hwy::hwy INTERFACE IMPORTED)
  target_include_directories(hwy::hwy INTERFACE ${LOSSD_TOOLCHAIN}/include)
else()
  find_package(hwy CONFIG REQUIRED)
endif()

add_library(lossd_kernels STATIC cpu/dispatch.cc)
target_link_libraries(lossd_kernels PUBLIC lossd_reference PRIVATE hwy::hwy)

set(vector_sources
  cpu/copy_rows.cc
  cpu/cross_entropy.cc
  cpu/cross_entropy_across_rows.cc
  cpu/elementwise_loss.cc
  cpu/exact_product.cc
  cpu/generate.cc
  cpu/head_loss.cc
  cpu/kernels.cc
  cpu/logits.cc
  cpu/lookup.cc
  cpu/product.cc
  cpu/rounding.cc
  cpu/row_loss.cc
  cpu/sums.cc
  cpu/tiles.cc
  cpu/update.cc)

# Builds vector kernels for one instruction set, in the namespace lossd::kernels::<isa>.
function(lossd_add_isa isa highway_target sources)
  add_library(lossd_kernels_${isa} OBJECT ${sources})
  target_include_directories(lossd_kernels_${isa} PRIVATE ${PROJECT_SOURCE_DIR}/common/include)
  target_link_libraries(lossd_kernels_${isa} PRIVATE hwy::hwy)
  target_compile_definitions(lossd_kernels_${isa} PRIVATE
    HWY_COMPILE_ONLY_STATIC LOSSD_ISA=${isa} LOSSD_HIGHWAY_TARGET=${highway_target})
  # Optimised in every build type, so that no inline function gets a copy of its own here.
  target_compile_options(lossd_kernels_${isa} PRIVATE -O3 -fno-exceptions ${exact_math} ${ARGN})
  target_sources(lossd_kernels PRIVATE $<TARGET_OBJECTS:lossd_kernels_${isa}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2 -maes -mpclmul -mtune=skylake)
  lossd_add_isa(avx2 HWY_AVX2 "${vector_sources}" ${avx2_flags} -mno-avx512f)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512cd -mavx512vl -mavx512dq -mavx512bw)
  lossd_add_isa(avx512 HWY_AVX3 "${vector_sources}" ${avx512_flags})
  lossd_add_isa(avx512_vnni HWY_AVX3_DL "cpu/exact_product.cc;cpu/tiles.cc" ${avx512_flags} -mavx512vnni
    -mavx512vbmi -mavx512vbmi2 -mavx512vpopcntdq -mavx512bitalg -mgfni -mvaes -mvpclmulqdq)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  lossd_add_isa(neon HWY_NEON "${vector_sources}" -march=armv8-a+crypto)
endif()
