cmake_minimum_required(VERSION 3.25.2)
project(lossd VERSION 0.2.0 LANGUAGES C CXX)

option(LOSSD_BUILD_TESTS "Build the tests, which need GoogleTest" OFF)
option(LOSSD_KERNELS_ONLY "Build only the CUDA kernels, or without CUDA the CPU's, and their tests" OFF)
# This halves the build's time. Private names must then differ between the sources of a target.
option(CMAKE_UNITY_BUILD "Compile the sources of each target together" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
if(CMAKE_CXX_BYTE_ORDER STREQUAL "BIG_ENDIAN")
  message(FATAL_ERROR "lossd needs a little-endian machine.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# Only the kernels gain from -O3, and they ask for it.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# Designated initializers leave fields at their defaults on purpose.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
# Abseil's headers must see this as they did when it was built. lossd has no assertions of its own.
add_compile_definitions($<$<CONFIG:Debug>:NDEBUG>)
include_directories(${PROJECT_SOURCE_DIR})
include(GNUInstallDirs)

find_package(Threads REQUIRED)
include(cmake/cuda.cmake)

# Programs look for their libraries where the build found them. Left to itself, CMake would keep room
# for the installed path with an empty entry, which means the current folder.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
# RUNPATH, unlike RPATH, gives way to LD_LIBRARY_PATH, and so to the simulator.
add_link_options(LINKER:--enable-new-dtags)

# For a GPU host that has nothing but nvcc and CMake, and for a cross compiler.
if(LOSSD_KERNELS_ONLY)
  add_subdirectory(kernels)
  add_subdirectory(tests/kernels)
  return()
endif()

find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(httplib CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(kernels)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(bench)
include(cmake/install.cmake)

if(LOSSD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
