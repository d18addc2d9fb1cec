set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

# A library of the messages in the protos that follow `service`, and of that one with its stubs.
function(add_proto_library name service)
  set(protos ${service} ${ARGN})
  list(TRANSFORM protos APPEND .proto OUTPUT_VARIABLE inputs)
  list(APPEND protos ${service}.grpc)
  list(TRANSFORM protos PREPEND ${generated}/)
  list(TRANSFORM protos APPEND .pb.cc OUTPUT_VARIABLE sources)
  list(TRANSFORM protos APPEND .pb.h OUTPUT_VARIABLE headers)
  add_custom_command(
    OUTPUT ${sources} ${headers}
    COMMAND protobuf::protoc -I. --cpp_out=${generated} ${inputs}
    COMMAND protobuf::protoc -I. --grpc_out=${generated}
      --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${service}.proto
    DEPENDS ${inputs}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    COMMENT "Generating C++ for ${name}")

  add_library(${name} STATIC ${sources})
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
  target_link_libraries(${name} PUBLIC gRPC::grpc++ protobuf::libprotobuf)
  target_compile_options(${name} PRIVATE -w)
  set_property(TARGET ${name} PROPERTY UNITY_BUILD OFF)  # protoc gives each file the same statics.
endfunction()

add_proto_library(lossd_proto
  lossd/v1/service
  google/rpc/status
  lossd/v1/checkpoints
  lossd/v1/compute
  lossd/v1/describe
  lossd/v1/errors
  lossd/v1/jobs
  lossd/v1/residents
  lossd/v1/tensor
  lossd/v1/training)

# Apart, so that a program can link both our client and Triton's.
add_proto_library(lossd_inference_proto inference/inference)

add_library(lossd_wire STATIC chunks.cc convert.cc)
target_link_libraries(lossd_wire PUBLIC lossd_common lossd_proto)
