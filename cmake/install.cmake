# Installs the programs, the protos, and the client library as the CMake package "lossd".

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/lossd)

install(TARGETS lossd lossctl)
install(DIRECTORY proto/inference proto/lossd DESTINATION ${CMAKE_INSTALL_DATADIR}/lossd/proto)

# Only lossd::client is for users. It is static, so the three that it links come along.
set_target_properties(lossd_client PROPERTIES EXPORT_NAME client)
# A user's compiler may have an older standard library than the one that those were built with.
if(LOSSD_TOOLCHAIN)
  target_link_libraries(lossd_common INTERFACE $<INSTALL_INTERFACE:${LOSSD_TOOLCHAIN}/lib/libstdc++.so>)
endif()
install(TARGETS lossd_client lossd_common lossd_proto lossd_wire EXPORT lossd-targets)
install(DIRECTORY client/cpp/include/ common/include/ TYPE INCLUDE)
install(EXPORT lossd-targets NAMESPACE lossd:: DESTINATION ${package_dir})
write_basic_package_version_file(lossd-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/lossd-config.cmake.in lossd-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/lossd-config.cmake ${PROJECT_BINARY_DIR}/lossd-config-version.cmake
  DESTINATION ${package_dir})
