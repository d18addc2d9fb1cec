#include "server/engine/shared_tensors.h"

#include <gtest/gtest.h>

#include "tests/support/test_engine.h"

namespace lossd::server {
namespace {

// Some kernels read their labels twice, and would trust what they saw the first time.
TEST(SharedTensors, OnlyAlignedFloatsOnACpuAreUsedWhereTheyLie) {
  struct alignas(kDeviceAlignment) Memory {
    std::byte bytes[16];
  };
  const auto memory = std::make_shared<Memory>();
  const auto stays = [&](Device& device, DType dtype, int offset) {
    CheckedArgument argument = {{"x", dtype, {1}}};
    argument.tensor = {
        dtype, {1}, ByteSpan(memory->bytes).subspan(offset, ElementSize(dtype)), false, memory};
    AdmittedCall call;
    call.sites = {&device};
    return InPlace(call, argument) != nullptr;
  };
  const std::unique_ptr<Device> cpu = MakeCpuDevice("cpu:0", {});
  OpaqueDevice accelerator("cpu:1", {});
  EXPECT_TRUE(stays(*cpu, DType::kBfloat16, 0));
  EXPECT_FALSE(stays(*cpu, DType::kInt64, 0));
  EXPECT_FALSE(stays(*cpu, DType::kFloat32, 3));
  EXPECT_FALSE(stays(accelerator, DType::kFloat32, 0));
}

}  // namespace
}  // namespace lossd::server
