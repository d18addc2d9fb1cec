# The compiler and libraries that scripts/setup installs, in the folder LOSSD_TOOLCHAIN. With
# LOSSD_CLANG, that compiler takes GCC's place, on GCC's standard library.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES LOSSD_TOOLCHAIN LOSSD_CLANG)
set(CMAKE_PREFIX_PATH ${LOSSD_TOOLCHAIN})
set(triple ${CMAKE_HOST_SYSTEM_PROCESSOR}-conda-linux-gnu)
set(CMAKE_C_COMPILER ${LOSSD_TOOLCHAIN}/bin/${triple}-gcc)
set(CMAKE_CXX_COMPILER ${LOSSD_TOOLCHAIN}/bin/${triple}-g++)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
# CMake adds no folder that the compiler searches by itself.
set(CMAKE_INSTALL_RPATH ${LOSSD_TOOLCHAIN}/lib)

if(LOSSD_CLANG)
  set(CMAKE_CXX_COMPILER ${LOSSD_CLANG}++)
  set(CMAKE_CXX_COMPILER_EXTERNAL_TOOLCHAIN ${LOSSD_TOOLCHAIN})
  set(CMAKE_SYSROOT ${LOSSD_TOOLCHAIN}/${triple}/sysroot)
endif()
