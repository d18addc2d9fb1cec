#include "common/host_allocator.h"

#include <gtest/gtest.h>

namespace lossd {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kGiB = 1 << 30;

TEST(HostAllocator, ReusesBlocksOfSimilarSize) {
  const auto allocator = std::make_shared<HostAllocator>(64 * kMiB);
  const void* const first = allocator->Allocate(8 * kMiB + 1).get();
  EXPECT_EQ(allocator->idle_bytes(), 9 * kMiB);
  const auto second = allocator->Allocate(8 * kMiB + 5000);
  EXPECT_EQ(second.get(), first);
  EXPECT_EQ(allocator->idle_bytes(), 0);
}

TEST(HostAllocator, GivesUpIdleBlocksToStayUnderItsLimit) {
  const auto allocator = std::make_shared<HostAllocator>(64 * kMiB);
  allocator->Allocate(32 * kMiB).reset();
  allocator->Allocate(8 * kMiB).reset();
  const auto large = allocator->Allocate(48 * kMiB);
  EXPECT_EQ(allocator->idle_bytes(), 8 * kMiB);
}

TEST(HostAllocator, GivesNullForWhatTheSystemCannotMap) {
  EXPECT_EQ(std::make_shared<HostAllocator>(INT64_MAX)->Allocate(int64_t{1} << 60), nullptr);
}

TEST(HostAllocator, KeepsMoreThanAGibibyteOnlyWhileTheSameSizesRecur) {
  const auto allocator = std::make_shared<HostAllocator>(16 * kGiB);
  for (int call = 0; call < 2; ++call) {
    EXPECT_EQ(allocator->idle_bytes(), call * (2 * kGiB + 640 * kMiB));
    const auto input = allocator->Allocate(640 * kMiB);
    const auto gradient = allocator->Allocate(2 * kGiB);
    EXPECT_EQ(allocator->idle_bytes(), 0);
  }
  const auto other = allocator->Allocate(kMiB);
  EXPECT_EQ(allocator->idle_bytes(), 640 * kMiB);
}

}  // namespace
}  // namespace lossd
