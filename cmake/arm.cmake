# A toolchain for 64-bit Arm, whose programs are static, so that qemu-user needs no Arm libraries.
# scripts/setup installs it beside the folder LOSSD_TOOLCHAIN.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES LOSSD_TOOLCHAIN)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER ${LOSSD_TOOLCHAIN}/../arm/bin/aarch64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${LOSSD_TOOLCHAIN}/../arm/bin/aarch64-conda-linux-gnu-g++)
set(CMAKE_EXE_LINKER_FLAGS_INIT -static)
