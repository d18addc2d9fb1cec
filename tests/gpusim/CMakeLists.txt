# Stands in for CUDA's runtime and driver when LD_LIBRARY_PATH names its folder. It is never
# installed, nothing links to it, and it links to nothing of lossd's.
add_library(gpusim SHARED
  control_instructions.cc
  driver.cc
  executor.cc
  float_instructions.cc
  global_memory.cc
  integer_instructions.cc
  machine.cc
  memory_instructions.cc
  parser.cc
  runtime_devices.cc
  runtime_kernels.cc
  runtime_memory.cc
  shared_memory.cc
  stream.cc)
set_target_properties(gpusim PROPERTIES
  OUTPUT_NAME cudart
  SOVERSION 13
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/gpusim
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(gpusim SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
# A warp's threads are the lanes of the host's vectors. It runs only where it was built.
target_compile_options(gpusim PRIVATE
  -O3 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-semantic-interposition)
# Python loads it too, and may have an older C++ library by then.
target_link_options(gpusim PRIVATE -static-libstdc++
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)
target_link_libraries(gpusim PRIVATE Threads::Threads)
# The driver is the same library, so that a process has one machine.
add_custom_command(TARGET gpusim POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcudart.so.13 $<TARGET_FILE_DIR:gpusim>/libcuda.so.1)

add_subdirectory(cublas_lt)

# These run only on the simulator, so they need no machine code.
add_executable(inexact_program tests/inexact_program.cu)
lossd_compile_as_cuda(inexact_program)
add_executable(gpusim_tests tests/gpusim_test.cc tests/planted_kernels.cu)
lossd_compile_as_cuda(gpusim_tests)
target_link_libraries(gpusim_tests PRIVATE GTest::gmock GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(gpusim_tests inexact_program gpusim)
