// The fused heads' workspace: it is bounded, and its size does not change the bits.

#include <gtest/gtest.h>

#include "server/devices/cuda_device.h"
#include "tests/support/random_calls.h"

namespace lossd::server {
namespace {

constexpr char kWorkspaceOption[] = "max_workspace_bytes";

// What the refusal of a limit of 0 asks for.
int64_t LeastLimit(TestEngine& engine, Call call) {
  call.options[kWorkspaceOption] = int64_t{0};
  const Result<Answer> refused = engine.Compute(call);
  if (refused.ok()) return 0;  // There are no classes, or no columns.
  EXPECT_EQ(Blame(refused), "LIMIT_EXCEEDED max_workspace_bytes,linear_weight");
  return std::stoll(refused.error().violations[0].expected.substr(std::string("at least ").size()));
}

TEST(Heads, TheLimitDoesNotChangeTheBitsOnAnyDevice) {
  std::list<TestEngine> engines;
  engines.emplace_back(OpaqueDevices({.threads = 3}));
  if (CountGpus().count > 0) engines.emplace_back(RealDevices(), "cuda:0");
  for (const char* op :
       {"linear_cross_entropy", "linear_kl_div", "linear_log_probs", "linear_topk"}) {
    for (uint64_t seed = 0; seed < 60; ++seed) {
      RandomCalls random(seed);
      Call call = random.Make(op);
      if (seed % 2 == 1) random.AddHeadOptions(call);
      const Answer whole = *engines.front().Compute(call);
      const int64_t least = LeastLimit(engines.front(), call);
      for (const int64_t limit : {least, 3 * least}) {
        call.options[kWorkspaceOption] = limit;
        for (TestEngine& engine : engines) {
          const Result<Answer> chunked = engine.Compute(call);
          ASSERT_TRUE(chunked.ok()) << chunked.error().Message();
          ASSERT_TRUE(chunked->bytes == whole.bytes)
              << op << ", seed " << seed << ", limit " << limit;
        }
      }
      call.options[kWorkspaceOption] = least - 1;
      EXPECT_FALSE(engines.front().Compute(call).ok());
    }
  }
}

// A streamed request, which is admitted without its bytes.
Call Declared(int64_t rows, int64_t classes, int64_t width, DType weight_type) {
  const auto tensor = [](DType dtype, Shape shape) {
    return InlineTensor{dtype, std::move(shape), {}, true};
  };
  return {.op = "linear_cross_entropy",
          .arguments = {{"input", tensor(DType::kFloat32, {rows, width})},
                        {"linear_weight", tensor(weight_type, {classes, width})},
                        {"target", tensor(DType::kInt64, {rows})}},
          .wrt = {"input", "linear_weight"}};
}

TEST(Heads, LogitsAndScratchStayUnderTheLimitWithAnyRowsAndThreads) {
  constexpr int64_t kClasses = 200'000;
  constexpr int64_t kWidth = 64;
  // Labels twice, the kept ones and their places, prediction, loss, weight.
  constexpr int64_t kBytesForEachRow = 8 + 8 + 16 + 8 + 4 + 4 + 1;
  TestEngine engine(CpuDevices({.threads = 96, .memory_limit = int64_t{4} << 30}));
  for (const int64_t rows : {1000, 100'000}) {
    for (const DType type : {DType::kFloat32, DType::kBfloat16}) {
      const auto admitted =
          Computation::Prepare(engine.engine(), {{Declared(rows, kClasses, kWidth, type)}});
      ASSERT_TRUE(admitted.ok()) << admitted.error().Message();
      // The weight and its gradient; a 16-bit one also has its float32 accumulator.
      const int64_t tensors = 8 * kClasses * kWidth + rows * (8 * kWidth + kBytesForEachRow);
      const int64_t workspace = engine.device("cpu").memory().usage().used - tensors;
      EXPECT_GT(workspace, 128 << 20);
      EXPECT_LE(workspace, (256 << 20) + 4096);
    }
  }
}

TEST(Heads, AnAbsurdNumberOfRowsIsRefusedWithoutListingItsChunks) {
  TestEngine engine(CpuDevices());
  EXPECT_EQ(Blame(engine.Compute(Declared(int64_t{1} << 40, 1 << 24, 1, DType::kFloat32))),
            "OUT_OF_MEMORY target");
}

}  // namespace
}  // namespace lossd::server
