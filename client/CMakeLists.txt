add_library(lossd_client STATIC
  cpp/checkpoints.cc
  cpp/client.cc
  cpp/connection.cc
  cpp/gpu_tensors.cc
  cpp/lease.cc
  cpp/messages.cc
  cpp/regions.cc
  cpp/residents.cc
  cpp/streamed_compute.cc
  cpp/tensor_stream.cc)
add_library(lossd::client ALIAS lossd_client)
target_include_directories(lossd_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/cpp/include>)
target_link_libraries(lossd_client PUBLIC lossd_common PRIVATE lossd_wire Threads::Threads)

add_executable(lossctl
  cli/built_in_calls.cc
  cli/call_words.cc
  cli/checkpoints.cc
  cli/compute.cc
  cli/describe.cc
  cli/jobs.cc
  cli/main.cc
  cli/output.cc
  cli/residents.cc
  cli/verify.cc
  cli/words.cc)
target_link_libraries(lossctl PRIVATE lossd_client lossd_files lossd_flags lossd_kernels)
