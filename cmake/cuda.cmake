# Looks for nvcc, and sets LOSSD_HAS_CUDA.

set(LOSSD_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO for where nvcc is found")
set(LOSSD_CUDA_ARCHITECTURES "75;80;89;90;100;120" CACHE STRING
  "The GPUs that get machine code. The driver compiles the PTX for any other")
option(LOSSD_ONLY_THESE_GPUS "Compile for this machine's GPUs alone, and without CUDA if it has none" OFF)

set(LOSSD_HAS_CUDA OFF)
if(NOT LOSSD_CUDA)
  return()
endif()

if(LOSSD_ONLY_THESE_GPUS)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE found RESULT_VARIABLE failure ERROR_QUIET)
  string(REPLACE "." "" found "${found}")
  string(REGEX MATCHALL "[0-9]+" found "${found}")
  list(FILTER found INCLUDE REGEX "^(75|[89].|...)$")  # CUDA 13 has dropped the older ones.
  list(REMOVE_DUPLICATES found)
  if(failure OR NOT found)
    message(NOTICE "This machine has no GPU for CUDA 13, so lossd is built without its CUDA backend.")
    return()
  endif()
  set(LOSSD_CUDA_ARCHITECTURES ${found})
endif()

if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER $ENV{CUDACXX} CACHE FILEPATH "The CUDA compiler" FORCE)
endif()
find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin)
set(nvcc_version "")
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
endif()
if(NOT nvcc_version MATCHES "release 13\\.")
  unset(CMAKE_CUDA_COMPILER CACHE)
  if(NOT LOSSD_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "The CUDA backend needs nvcc 13. Put it on PATH, or name it in CUDACXX.")
  endif()
  message(NOTICE "There is no nvcc 13, so lossd is built without its CUDA backend.")
  return()
endif()

# As a shared library, so that the tests' simulator can take its place.
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(LOSSD_HAS_CUDA ON)

# Gives a target's .cu files the flags that keep the bits. All machine code comes from one PTX, the
# one that the tests interpret: a later compute_N has another front end.
function(lossd_compile_as_cuda target)
  list(TRANSFORM ARGN PREPEND sm_ OUTPUT_VARIABLE codes)
  list(APPEND codes compute_75)
  list(JOIN codes "," codes)
  set(flags --fmad=false --expt-relaxed-constexpr --no-compress
    --generate-code=arch=compute_75,code=[${codes}] -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-Wno-unknown-pragmas)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  target_link_libraries(${target} PUBLIC CUDA::cudart)
endfunction()
