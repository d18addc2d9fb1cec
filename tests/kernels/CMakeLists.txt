# Nothing here may need more than the standard library, and nvcc or Highway's headers.

add_library(lossd_kernel_cases STATIC
  basic_suites.cc case.cc exact_suites.cc head_suites.cc host_backend.cc logit_suites.cc
  loss_suites.cc shard_suites.cc
  training_suites.cc)
target_link_libraries(lossd_kernel_cases PUBLIC lossd_reference)

if(TARGET lossd_kernels)
  add_executable(cpu_kernel_tests cpu_kernel_tests.cc)
  target_link_libraries(cpu_kernel_tests PRIVATE lossd_kernel_cases lossd_kernels)
endif()

if(NOT LOSSD_HAS_CUDA)
  return()
endif()

add_library(lossd_gpu_backend STATIC gpu_backend.cc)
target_link_libraries(lossd_gpu_backend PUBLIC lossd_cuda_kernels ${CMAKE_DL_LIBS})

add_executable(cuda_kernel_tests cuda_kernel_tests.cc)
target_link_libraries(cuda_kernel_tests PRIVATE lossd_gpu_backend lossd_kernel_cases)

add_executable(kernel_meter
  ${PROJECT_SOURCE_DIR}/bench/kernel_meter.cc ${PROJECT_SOURCE_DIR}/bench/kernel_workloads.cc)
target_link_libraries(kernel_meter PRIVATE lossd_gpu_backend)
