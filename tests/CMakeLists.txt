find_package(GTest CONFIG REQUIRED)

add_library(lossd_test_support STATIC
  support/opaque_device.cc
  support/random_calls.cc
  support/random_losses.cc
  support/test_engine.cc)
target_link_libraries(lossd_test_support PUBLIC lossd_engine lossd_gpus)

add_executable(lossd_tests
  cpp/access_test.cc
  cpp/address_test.cc
  cpp/cadence_test.cc
  cpp/cgroup_test.cc
  cpp/device_test.cc
  cpp/engine_test.cc
  cpp/files_test.cc
  cpp/gpu_test.cc
  cpp/head_test.cc
  cpp/head_traffic_test.cc
  cpp/host_allocator_test.cc
  cpp/math_test.cc
  cpp/phase_test.cc
  cpp/placement_test.cc
  cpp/same_bits_test.cc
  cpp/shards_test.cc
  cpp/shared_tensors_test.cc
  cpp/store_test.cc
  cpp/timers_test.cc
  cpp/training_test.cc
  cpp/client_test.cc
  cpp/client_gpu_test.cc
  fuzz/property_test.cc)
target_link_libraries(lossd_tests PRIVATE
  lossd_client lossd_fuzz_targets lossd_machine lossd_rpc GTest::gmock GTest::gtest_main
  ${CMAKE_DL_LIBS})
add_library(lossd_abseil_under_tsan OBJECT support/abseil_under_tsan.cc)
target_link_libraries(lossd_abseil_under_tsan PRIVATE absl::synchronization)
target_link_libraries(lossd_tests PRIVATE lossd_abseil_under_tsan)
set_property(TARGET lossd_tests PROPERTY LINK_LIBRARY_OVERRIDE_lossd_proto WHOLE_ARCHIVE)
add_test(NAME lossd_tests COMMAND lossd_tests)

# Built here so that it is linted. A test builds it again, against an installed lossd.
add_executable(consumer consumer/main.cc)
target_link_libraries(consumer PRIVATE lossd::client)

add_subdirectory(fuzz)
add_subdirectory(kernels)
if(LOSSD_HAS_CUDA)
  add_subdirectory(gpusim)
endif()
