#include "common/address.h"

#include <gtest/gtest.h>

namespace lossd {
namespace {

TEST(Address, LoopbackIsLocalHoweverItIsWritten) {
  for (const char* address : {"unix:/run/lossd", "127.0.0.1:1", "127.8.9.1:1", "LocalHost:1",
                              "[::1]:1", "dns:///localhost:1", "ipv4:127.0.0.1:1", "ipv6:[::1]:1"})
    EXPECT_TRUE(IsLocalAddress(address)) << address;
}

TEST(Address, NoOtherIsLocal) {
  for (const char* address :
       {"", "0.0.0.0:1", "[::]:1", "128.0.0.1:1", "localhost.example:1", "127.0.0.1.example:1",
        "dns:///lossd:1", "ipv4:127.0.0.1:1,0.0.0.0:1"})
    EXPECT_FALSE(IsLocalAddress(address)) << address;
}

TEST(Address, SplitsOnlyAHostWithAPortInRange) {
  EXPECT_EQ(SplitAddress("dns:///Host:65535")->host, "host");
  EXPECT_EQ(SplitAddress("[::1]:7")->host, "::1");
  EXPECT_EQ(SplitAddress("[::1]:7")->port, 7);
  for (const char* address : {"host", "host:", ":1", "host:65536", "host:-1"})
    EXPECT_FALSE(SplitAddress(address)) << address;
}

}  // namespace
}  // namespace lossd
