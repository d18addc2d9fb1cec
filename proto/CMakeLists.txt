set(generated ${PROJECT_BINARY_DIR}/generated)
set(protos
  google/rpc/status
  lossd/v1/checkpoints
  lossd/v1/compute
  lossd/v1/describe
  lossd/v1/errors
  lossd/v1/residents
  lossd/v1/service
  lossd/v1/tensor
  lossd/v1/training)
list(TRANSFORM protos APPEND .proto OUTPUT_VARIABLE inputs)
list(APPEND protos lossd/v1/service.grpc)
list(TRANSFORM protos PREPEND ${generated}/)
list(TRANSFORM protos APPEND .pb.cc OUTPUT_VARIABLE sources)
list(TRANSFORM protos APPEND .pb.h OUTPUT_VARIABLE headers)

file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${sources} ${headers}
  COMMAND protobuf::protoc -I. --cpp_out=${generated} ${inputs}
  COMMAND protobuf::protoc -I. --grpc_out=${generated}
    --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> lossd/v1/service.proto
  DEPENDS ${inputs}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMENT "Generating C++ from the protos")

add_library(lossd_proto STATIC ${sources})
target_include_directories(lossd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(lossd_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
target_compile_options(lossd_proto PRIVATE -w)

add_library(lossd_wire STATIC convert.cc)
target_link_libraries(lossd_wire PUBLIC lossd_common lossd_proto)
