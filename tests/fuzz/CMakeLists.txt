add_library(lossd_fuzz_targets STATIC
  files.cc message_mutator.cc request_seeds.cc requests.cc targets.cc)
target_link_libraries(lossd_fuzz_targets PUBLIC lossd_files lossd_messages lossd_test_support
  PRIVATE absl::log_globals)

# Always compiled, so that it is linted.
add_library(lossd_fuzzer_main OBJECT fuzzer.cc)
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE lossd_fuzzer_main lossd_fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
