# Stands in for cuBLASLt, beside the simulator.
add_library(gpusim_cublas_lt SHARED cublas_lt.cc)
set_target_properties(gpusim_cublas_lt PROPERTIES
  OUTPUT_NAME cublasLt
  SOVERSION 13
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/gpusim)
target_include_directories(gpusim_cublas_lt SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(gpusim_cublas_lt PRIVATE -O3 -march=native)
target_link_libraries(gpusim_cublas_lt PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(gpusim gpusim_cublas_lt)

# It has only static assertions.
if(EXISTS ${CUDAToolkit_TARGET_DIR}/include/cublasLt.h)
  add_library(cublas_lt_headers_agree OBJECT headers_agree.cc)
  target_include_directories(cublas_lt_headers_agree SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
