add_library(lossd_common STATIC
  address.cc cuda_context.cc error.cc host_allocator.cc names.cc side_socket.cc tensor.cc text.cc)
target_include_directories(lossd_common PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(lossd_common PUBLIC cxx_std_20)
target_link_libraries(lossd_common
  PUBLIC absl::function_ref absl::strings absl::str_format
  PRIVATE utf8_range::utf8_validity ${CMAKE_DL_LIBS})

add_library(lossd_files STATIC files.cc npy.cc safetensors.cc)
target_link_libraries(lossd_files PUBLIC lossd_common PRIVATE nlohmann_json::nlohmann_json)

add_library(lossd_flags STATIC flag_words.cc flags.cc secrets.cc)
target_compile_definitions(lossd_flags PUBLIC LOSSD_VERSION="${PROJECT_VERSION}")
target_link_libraries(lossd_flags PUBLIC lossd_common absl::flags absl::flags_parse)
