# A user's project, which knows lossd only as an installed package.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(lossd 0.1 REQUIRED)
add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE lossd::client)
