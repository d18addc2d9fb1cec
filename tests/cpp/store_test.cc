#include <gtest/gtest.h>

#include <thread>

#include "tests/support/test_engine.h"

namespace lossd::server {
namespace {

class Residents : public testing::Test {
 protected:
  Result<Resident> Put(const Naming& naming) { return engine.Put(naming, arena.Floats({1}, {1})); }

  std::vector<std::string> Names(const std::string& prefix = "", const std::string& after = "") {
    std::vector<std::string> names;
    for (const StoredPtr& stored : store.List(prefix, after, 3)) names.push_back(stored->info.name);
    return names;
  }

  Arena arena;
  TestEngine engine{CpuDevices()};
  Store& store = engine.store();
};

TEST_F(Residents, AReferenceNeverReachesAnotherTensorOfTheSameName) {
  const Resident first = *Put({"w"});
  EXPECT_EQ(Blame(Put({"w"})), "TENSOR_EXISTS name");
  const Resident second = *Put({.name = "w", .replace = true});
  EXPECT_EQ(Blame(store.Find(first.ref())), "STATE_LOST name");
  EXPECT_EQ(Blame(store.Delete(first.ref())), "STATE_LOST name");
  EXPECT_EQ(Blame(store.Find({"w", second.incarnation, 1})), "ok");
  EXPECT_EQ(Blame(store.Find({"w", second.incarnation, 2})), "STALE_VERSION name");
  EXPECT_EQ(Blame(store.Delete(second.ref())), "ok");
  EXPECT_EQ(Blame(store.Find(second.ref())), "TENSOR_NOT_FOUND name");
}

TEST_F(Residents, AReferenceFromAnotherServerIsStateLost) {
  TestEngine other(CpuDevices());
  EXPECT_EQ(Blame(other.store().Find(Put({"w"})->ref())), "STATE_LOST name");
}

TEST_F(Residents, BadNamesAreRefused) {
  EXPECT_EQ(Blame(Put({""})), "INVALID_VALUE name");
  EXPECT_EQ(Blame(Put({"a\nb"})), "INVALID_VALUE name");
  EXPECT_EQ(Blame(Put({"~mine"})), "INVALID_VALUE name");
  EXPECT_EQ(Blame(Put({std::string(256, 'x')})), "LIMIT_EXCEEDED name");
  EXPECT_EQ(Blame(Put({"модель/layer.0 weight"})), "ok");
}

TEST_F(Residents, AreListedByPrefixInPages) {
  for (const char* name : {"b3", "a", "b", "b1", "c", "b2"}) ASSERT_TRUE(Put({name}).ok());
  EXPECT_EQ(Names("b"), (std::vector<std::string>{"b", "b1", "b2"}));
  EXPECT_EQ(Names("b", "b2"), std::vector<std::string>{"b3"});
}

TEST_F(Residents, UnnamedOnesLastWhileTheirLeaseIsHeld) {
  engine.engine().job->leases().Hold("held");
  const Resident held = *Put({.lease = "held"});
  const Resident abandoned = *Put({.lease = "never held"});
  ASSERT_TRUE(Put({.name = "named", .lease = "never held"}).ok());
  EXPECT_TRUE(Eventually([&] { return !store.Find(abandoned.ref()).ok(); }));
  EXPECT_EQ(Names(), (std::vector<std::string>{"named", held.name}));
  engine.engine().job->leases().Drop("held");
  EXPECT_TRUE(Eventually([&] { return Names() == std::vector<std::string>{"named"}; }));
}

TEST(Leases, OutliveABreakShorterThanTheGrace) {
  std::atomic<int> ended = 0;
  Leases leases(std::chrono::hours(1),
                {.on_lapse = [&](const std::string&) { return ++ended > 0; }});
  leases.Hold("a");
  leases.Drop("a");
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_EQ(ended, 0);
}

TEST(Leases, EachLapsesOnceUnlessItIsHeld) {
  std::atomic<int> lapsed = 0;
  Leases leases(std::chrono::milliseconds(1), {.on_lapse = [&](const std::string& id) {
                  ++lapsed;
                  return id == "kept";
                }});
  leases.Hold("held");
  for (const char* id : {"held", "kept", "a", "b"}) leases.Touch(id);
  EXPECT_TRUE(Eventually([&] { return leases.All().size() == 2; }));
  EXPECT_TRUE(Eventually([&] { return lapsed == 3; }));
  EXPECT_EQ(leases.All().at("kept").phase, Leases::Phase::kLapsed);
  leases.Drop("held");
  EXPECT_TRUE(Eventually([&] { return leases.All().size() == 1; }));
  EXPECT_EQ(lapsed, 4);
}

}  // namespace
}  // namespace lossd::server
