// The C++ client, against a server on loopback whose devices are opaque.

#include "lossd/client.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <thread>

#include "server/monitor/metrics.h"
#include "server/rpc/server.h"
#include "tests/support/test_engine.h"

namespace lossd {
namespace {

using server::Blame;
using testing::ElementsAre;

class CppClient : public testing::Test {
 protected:
  static Call LookUp(const std::vector<int32_t>& rows, std::variant<Tensor, ResidentRef> table) {
    return {.op = "embedding",
            .arguments = {{"input", Tensor::Borrow(DType::kInt32, {std::ssize(rows)}, rows)},
                          {"weight", std::move(table)}}};
  }

  // 3 MB: streamed, in chunks that do not end with its rows.
  Tensor LargeTable() {
    std::iota(values.begin(), values.end(), 0.0F);
    return Tensor::Borrow(DType::kFloat32, {250'000, 3}, values);
  }

  std::vector<float> values = std::vector<float>(750'000);
  server::TestEngine engine{server::OpaqueDevices(), "cpu:0,cpu:1", "second=cpu:1"};
  server::ReplyBuffers replies{engine.engine().pools, 64 << 20};
  server::Metrics metrics{engine.engine().pools, engine.jobs(), replies};
  std::unique_ptr<server::Server> server = *server::Server::Start(
      {engine.engine().pools, engine.jobs(), replies, metrics}, {"127.0.0.1:0"});
  Client client{server->address()};
};

TEST_F(CppClient, StreamsLargeArgumentsAndGradients) {
  const std::vector<int32_t> rows = {249'999, 1, 1};
  Call call = LookUp(rows, LargeTable());
  call.wrt = {"weight"};
  const std::vector<CallResult> results = *client.ComputeAll({call, LookUp(rows, LargeTable())});
  EXPECT_THAT(results[1].output->values<float>(),
              ElementsAre(749'997, 749'998, 749'999, 3, 4, 5, 3, 4, 5));
  const auto gradient = results[0].gradients.at("weight").values<float>();
  EXPECT_THAT(gradient.first(7), ElementsAre(0, 0, 0, 2, 2, 2, 0));
  EXPECT_EQ(gradient.back(), 1);
  EXPECT_EQ(results[0].device + results[1].device, "cpu:0cpu:1");
}

TEST_F(CppClient, UsesAResultsMemoryAgainOnlyOnceItIsDropped) {
  const std::vector<int32_t> rows = {0};
  Call call = LookUp(rows, LargeTable());
  call.wrt = {"weight"};
  const auto gradient = [&] { return client.Compute(call)->gradients.at("weight"); };
  const Tensor kept = gradient();
  const std::byte* const dropped = gradient().bytes.data();
  const std::vector<float> squatter = values;
  EXPECT_NE(dropped, kept.bytes.data());
  EXPECT_EQ(gradient().bytes.data(), dropped);
}

TEST_F(CppClient, TurnsToAStreamWhenASmallRequestHasALargeResult) {
  const Resident table =
      *client.Create({"t"}, DType::kFloat32, {1, 1000}, {"constant", {{"value", 7.0}}});
  const std::vector<int32_t> rows(2000);
  const CallResult result = *client.Compute(LookUp(rows, table.ref()));
  const auto output = result.output->values<float>();
  EXPECT_EQ(std::count(output.begin(), output.end(), 7.0F), 2'000'000);
}

TEST_F(CppClient, ManagesResidentsAndReportsProgress) {
  std::vector<Progress> seen;
  Client pinned(server->address(),
                {.pool = "second", .on_progress = [&](const Progress& p) { seen.push_back(p); }});
  const Resident table = *pinned.Put({.name = "t", .origin = "a test"}, LargeTable());
  EXPECT_THAT(table.devices, ElementsAre("cpu:1"));
  ASSERT_EQ(seen.size(), 3U);
  EXPECT_EQ(seen.back().done_bytes, 3'000'000);
  EXPECT_THAT(client.Move(table.ref(), "cpu:0")->devices, ElementsAre("cpu:0"));
  EXPECT_THAT(pinned.Replicate(table.ref())->devices, ElementsAre("cpu:0", "cpu:1"));
  EXPECT_EQ(client.Get({"t"})->origin, "a test");
  const Tensor read = *client.Read({"t"});
  EXPECT_TRUE(std::ranges::equal(read.values<float>(), values));
  EXPECT_EQ(Blame(client.Delete(table.ref())), "ok");
  EXPECT_EQ(Blame(client.Read({"t"})), "TENSOR_NOT_FOUND name");
}

TEST_F(CppClient, WaitsOutAnOverloadAlsoWithARequestThatIsSentOnce) {
  server::MemoryBudget& memory = engine.device("cpu:0").memory();
  auto everything = memory.Reserve(memory.usage().limit);
  const std::jthread releaser([&] {
    server::Eventually([&] { return metrics.Text().find("OVERLOADED\"} 7") != std::string::npos; });
    *everything = {};
  });
  EXPECT_EQ(Blame(client.Put({"t"}, LargeTable(), "cpu:0")), "ok");
}

TEST_F(CppClient, AJobHasItsOwnNames) {
  Client other(server->address(), {.job = "other"});
  ASSERT_EQ(Blame(other.Put({"t"}, LargeTable(), "cpu:0")), "ok");
  EXPECT_EQ(Blame(client.Read({"t"})), "TENSOR_NOT_FOUND name");
  const JobUsage listed = client.ListJobs()->back();
  EXPECT_EQ(listed.name, "other");
  EXPECT_EQ(listed.devices.at(0).weight_bytes, 3'000'000);
  EXPECT_EQ(Blame(client.DeleteJob("other")), "ok");
  EXPECT_EQ(Blame(other.Read({"t"})), "TENSOR_NOT_FOUND name");
}

TEST_F(CppClient, BalancesOverTheServersThatAreUpAndChangesNone) {
  server::TestEngine other_engine(server::CpuDevices(), "cpu:7");
  const server::ReplyBuffers other_replies(other_engine.engine().pools, 64 << 20);
  auto other = *server::Server::Start(
      {other_engine.engine().pools, other_engine.jobs(), other_replies, metrics}, {"127.0.0.1:0"});
  Client balancing(server->address() + ", " + other->address());
  const std::vector<int32_t> rows = {1};
  Call call = LookUp(rows, LargeTable());
  for (const std::string device : {"cpu:0", "cpu:7"})
    EXPECT_TRUE(server::Eventually([&] { return balancing.Compute(call)->device == device; }));
  other.reset();
  for (int i = 0; i < 4; ++i) EXPECT_EQ(Blame(balancing.Compute(call)), "ok");

  call.keep = ResidentName{};
  EXPECT_EQ(Blame(balancing.Compute(call)), "INVALID_OPTION balance");
  EXPECT_EQ(Blame(balancing.Put({"t"}, LargeTable())), "INVALID_OPTION balance");
  EXPECT_EQ(Blame(balancing.Create({}, DType::kInt8, {1})), "INVALID_OPTION balance");
  EXPECT_THAT(Client("one:1,two:2").Describe().error().Message(), testing::HasSubstr("in numbers"));
}

TEST_F(CppClient, SharesMemoryAndItsResultsOutliveLaterCallsAndItself) {
  const std::string address = "unix:" + testing::TempDir() + "lossd-" + std::to_string(getpid());
  auto local = *server::Server::Start({engine.engine().pools, engine.jobs(), replies, metrics},
                                      {.address = address, .shared_memory = true});
  const std::vector<int32_t> rows = {1};
  std::vector<Tensor> gradients;
  int chunks = 0;
  {
    Client sharing(address, {.on_progress = [&](const Progress&) { ++chunks; }});
    for (const float scale : {1.0F, 2.0F, 3.0F}) {
      const std::vector<float> upstream(3, scale);
      Call call = LookUp(rows, LargeTable());
      call.wrt = {"weight"};
      call.grad_output = {"", Tensor::Borrow(DType::kFloat32, {1, 3}, upstream)};
      chunks = 0;
      const CallResult result = *sharing.Compute(call);
      EXPECT_THAT(result.output->values<float>(), ElementsAre(3, 4, 5));
      gradients.push_back(result.gradients.at("weight"));
    }
  }
  EXPECT_EQ(chunks, 1);  // The small output.
  local.reset();
  for (int i = 0; i < 3; ++i) EXPECT_EQ(gradients[i].values<float>()[3], i + 1);
}

TEST_F(CppClient, GetsWholeErrorsAlsoWhileItIsStillSending) {
  const std::vector<int32_t> rows = {0, -5};
  const auto bad_value = client.Compute(LookUp(rows, LargeTable()));
  ASSERT_EQ(Blame(bad_value), "INDEX_OUT_OF_RANGE input");
  EXPECT_THAT(*bad_value.error().violations[0].position, ElementsAre(1));
  EXPECT_THAT(bad_value.error().Message(), testing::HasSubstr("weight  float32[250000,3]"));
  EXPECT_EQ(Blame(client.Put({"t"}, LargeTable(), "cuda")), "UNKNOWN_DEVICE device");

  Tensor cut_short = LargeTable();
  cut_short.shape[0] += 1;
  EXPECT_EQ(Blame(client.Compute(LookUp(rows, cut_short))), "MALFORMED_TENSOR weight");
}

TEST_F(CppClient, FreesItsUnnamedTensorsWhenItGoes) {
  {
    Client owner(server->address());
    ASSERT_TRUE(owner.Create({}, DType::kInt8, {1})->leased);
    EXPECT_EQ(client.List()->size(), 1U);
  }
  EXPECT_EQ(client.List()->size(), 0U);
}

TEST_F(CppClient, DoesNotInheritAnothersFailureToConnect) {
  const std::string address = "unix:" + testing::TempDir() + "lossd-" + std::to_string(getpid());
  Client early(address);
  EXPECT_EQ(Blame(early.Describe()), "UNAVAILABLE ");
  auto late = *server::Server::Start({engine.engine().pools, engine.jobs(), replies, metrics},
                                     {.address = address});
  EXPECT_TRUE(Client(address).Put({.name = "t"}, LargeTable()).ok());
  EXPECT_TRUE(early.Get({"t"}).ok());
}

TEST_F(CppClient, SaysWhenTheServerIsGone) {
  server.reset();
  const auto info = client.Describe();
  EXPECT_EQ(Blame(info), "UNAVAILABLE ");
  EXPECT_THAT(info.error().Message(), testing::HasSubstr("check that lossd is listening"));
}

}  // namespace
}  // namespace lossd
