// The first promise: every instruction set, thread count and kind of device gives the same bits.

#include <gtest/gtest.h>

#include <cfenv>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/digest.h"
#include "common/text.h"
#include "server/devices/cuda_device.h"
#include "server/devices/self_test.h"
#include "server/ops/registry.h"
#include "tests/support/random_calls.h"

namespace lossd::server {
namespace {

constexpr uint64_t kCallsPerOp = 150;
constexpr uint64_t kCallsPerPrecision = 45;

// The reference on one thread comes first. GPUs, real or simulated, are there if CUDA finds any.
std::list<TestEngine> EveryKindOfDevice() {
  std::list<TestEngine> engines;
  for (const auto* const* form = kernels::SupportedKernels(); *form != nullptr; ++form) {
    engines.emplace_front(OpaqueDevices({.threads = 3, .kernels = *form}));
    for (const int threads : {3, 2, 1}) {
      engines.emplace_front(CpuDevices({.threads = threads, .kernels = *form}));
    }
  }
  if (CountGpus().count > 0) engines.emplace_back(RealDevices(), EveryGpu());
  return engines;
}

std::string Describe(const Call& call) {
  std::string text = call.op;
  for (const Argument& argument : call.arguments) {
    const auto& tensor = std::get<InlineTensor>(argument.source);
    absl::StrAppend(&text, " ", argument.name, "=", FormatType(tensor.dtype, tensor.shape));
  }
  for (const auto& [name, value] : call.options)
    absl::StrAppend(&text, " ", name, "=", FormatValue(value));
  return text;
}

uint64_t DigestOf(const std::string& bytes, uint64_t so_far = kEmptyDigest) {
  return Digest(std::as_bytes(std::span(bytes)), so_far);
}

// These pin numerics version 2. Other bits need another version.
const std::map<std::string, uint64_t>& PinnedDigests() {
  static const auto* const kDigests = new std::map<std::string, uint64_t>{
      {"cross_entropy", 0x9b151f6a19e7b650},
      {"kl_div", 0x970b53cbeb7df6d5},
      {"embedding", 0x39c4c821b0d58183},
      {"embedding_bag", 0xc067b15dcb4f7d0f},
      {"embedding_bag_collection", 0xeea50995f8eb3225},
      {"lengths_to_offsets", 0x2d065a4e3f004b8d},
      {"linear", 0xa18076257c4e16c8},
      {"nll_loss", 0x3955e7f08cf93909},
      {"binary_cross_entropy_with_logits", 0x41be816480515f6d},
      {"mse_loss", 0x468024f46affd848},
      {"l1_loss", 0xb3226e020d49e555},
      {"huber_loss", 0xf7d63ed9acc16581},
      {"triplet_margin_loss", 0xe18d4b6f9dd5a93a},
      {"batch_hard_triplet_loss", 0xa362137488e97b54},
      {"linear_cross_entropy", 0xee83bc0c3a039d12},
      {"linear_kl_div", 0x069a44f95a7c7fc2},
      {"linear_at_high", 0x57ea9012bd959779},
      {"linear_at_medium", 0x94e96898a923a31c},
      {"linear_cross_entropy_at_high", 0x0f90f62bb763cc6d},
      {"linear_cross_entropy_at_medium", 0x5e1c03b53813852b},
      {"linear_kl_div_at_high", 0x39c6cc3a0563888d},
      {"linear_kl_div_at_medium", 0x8eb96ad727a6792b},
      {"linear_cross_entropy_at_random", 0x0309a16c98c55592},
      {"linear_kl_div_at_random", 0xcf0258e3a097ed01},
      {"linear_log_probs", 0xb21dd42f63c12ed3},
      {"linear_log_probs_at_high", 0x87d3cd8e7ac5c207},
      {"linear_log_probs_at_medium", 0x6c1677189a5c86d2},
      {"linear_log_probs_at_random", 0xec3568b80bccdcf5},
      {"linear_topk", 0x348fb2c102e5cce1},
      {"linear_topk_at_high", 0x962260a732872dca},
      {"linear_topk_at_medium", 0x64614b3dc3d866c0},
      {"linear_topk_at_random", 0xda19776a46c6aedd},
      {"create", 0xb461d5157592b720},
  };
  return *kDigests;
}

// An op's name, and then perhaps "_at_" and a precision, or "_at_random" for a head's options.
class EveryOp : public testing::TestWithParam<std::string> {};

TEST_P(EveryOp, GivesThePinnedBitsOnEveryKindOfDevice) {
  const auto [op, precision] =
      std::pair<std::string, std::string>(absl::StrSplit(GetParam(), "_at_"));
  std::list<TestEngine> engines = EveryKindOfDevice();
  uint64_t digest = kEmptyDigest;
  for (uint64_t seed = 0; seed < (precision.empty() ? kCallsPerOp : kCallsPerPrecision); ++seed) {
    RandomCalls random(seed);
    Call call = random.Make(op);
    if (!precision.empty()) call.options["precision"] = precision;
    if (precision == "random") random.AddHeadOptions(call);
    SCOPED_TRACE(absl::StrCat("seed ", seed, ": ", Describe(call)));
    std::optional<Answer> expected;
    for (TestEngine& engine : engines) {
      const std::vector<Device*>& devices = engine.default_pool().devices;
      const Device& device = *devices[seed % devices.size()];
      call.device = device.name();
      const Result<Answer> answer = engine.Compute(call);
      ASSERT_TRUE(answer.ok()) << answer.error().Message();
      if (!expected) expected = *answer;
      for (const auto& [name, bytes] : expected->bytes) {
        ASSERT_TRUE(answer->bytes.at(name) == bytes)
            << name << " differs on " << device.Description();
      }
    }
    for (const auto& [name, bytes] : expected->bytes) digest = DigestOf(bytes, digest);
  }
  EXPECT_EQ(digest, PinnedDigests().at(GetParam())) << GetParam() << " 0x" << std::hex << digest;
}

std::vector<std::string> OpNames() {
  std::vector<std::string> names;
  for (const Op& op : AllOps()) {
    names.push_back(op.name);
    if (FindNamed(op.options, "precision") != nullptr)
      names.insert(names.end(), {op.name + "_at_high", op.name + "_at_medium"});
    if (FindNamed(op.options, "softcap") != nullptr) names.push_back(op.name + "_at_random");
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(SameBits, EveryOp, testing::ValuesIn(OpNames()),
                         [](const auto& test) { return test.param; });

TEST(SameBits, SeededTensorsAreThePinnedOnesOnEveryKindOfDevice) {
  for (TestEngine& engine : EveryKindOfDevice()) {
    uint64_t digest = kEmptyDigest;
    for (const DType dtype : {DType::kFloat32, DType::kBfloat16, DType::kFloat16}) {
      for (const char* init : {"normal", "uniform", "ones"}) {
        ASSERT_TRUE(
            engine.Create({{"t", "", true}, {}, dtype, {70'001}, {init, {}, 1ULL << 40}}).ok());
        digest = DigestOf(engine.Read("t"), digest);
      }
    }
    ASSERT_EQ(digest, PinnedDigests().at("create")) << "create 0x" << std::hex << digest;
  }
}

TEST(SameBits, EveryKindOfDevicePassesItsSelfTest) {
  for (TestEngine& engine : EveryKindOfDevice()) {
    for (Device* device : engine.default_pool().devices) {
      const Status status = RunSelfTest(*device);
      EXPECT_TRUE(status.ok()) << status.error().Message();
    }
  }
}

TEST(SameBits, AKernelThatRoundsDifferentlyFailsTheSelfTest) {
  kernels::HostKernels faulty = kernels::ReferenceKernels();
  faulty.product = [](const kernels::Product& args, kernels::Range rows, kernels::Range columns,
                      float* scratch) {
    std::fesetround(FE_UPWARD);
    kernels::ReferenceKernels().product(args, rows, columns, scratch);
  };
  EXPECT_EQ(Blame(RunSelfTest(*MakeCpuDevice("cpu:0", {.kernels = &faulty}))), "DEVICE_FAILED ");
}

TEST(SameBits, DevicesDoNotInheritTheFloatingPointModeOfTheirMaker) {
  std::fesetround(FE_TOWARDZERO);
  TestEngine tainted(CpuDevices({.threads = 3}));
  std::fesetround(FE_TONEAREST);
  TestEngine clean(CpuDevices());
  const CreateRequest request = {{"t"}, {}, DType::kFloat32, {4'000'000}, {"normal"}};
  ASSERT_TRUE(tainted.Create(request).ok() && clean.Create(request).ok());
  EXPECT_TRUE(tainted.Read("t") == clean.Read("t"));
}

TEST(SameBits, Every16BitValueSurvivesALookUpButNaNsBecomeOne) {
  for (const auto& [dtype, infinity, nan] : {std::tuple(DType::kBfloat16, 0x7f80, 0x7fc0),
                                             std::tuple(DType::kFloat16, 0x7c00, 0x7e00)}) {
    std::vector<uint16_t> values(1 << 16);
    std::vector<uint16_t> expected(values.size());
    for (int bits = 0; bits < std::ssize(values); ++bits) {
      values[bits] = bits;
      expected[bits] = (bits & 0x7fff) > infinity ? nan : bits;
    }
    Arena arena;
    const Call call = {.op = "embedding",
                       .arguments = {{"input", arena.Indices({}, {0})},
                                     {"weight", arena.Make(dtype, {1, 1 << 16}, values)}}};
    for (TestEngine& engine : EveryKindOfDevice()) {
      EXPECT_EQ(DigestOf(engine.Compute(call)->bytes.at("output")),
                Digest(std::as_bytes(std::span(expected))));
    }
  }
}

// Cuts one row out of the arguments that have one for each.
Call OneRowOf(Call call, const std::vector<std::string>& batched, int64_t row) {
  for (Argument& argument : call.arguments) {
    if (std::count(batched.begin(), batched.end(), argument.name) == 0) continue;
    auto& tensor = std::get<InlineTensor>(argument.source);
    const size_t row_bytes = tensor.bytes.size() / tensor.shape[0];
    tensor.bytes = tensor.bytes.subspan(row * row_bytes, row_bytes);
    tensor.shape[0] = 1;
  }
  return call;
}

// The batched arguments of a call that has rows, and unreduced results; else none.
std::vector<std::string> BatchedArguments(Call& call) {
  const auto rank = std::get<InlineTensor>(call.arguments[0].source).shape.size();
  if (call.options.contains("reduction")) {
    call.options["reduction"] = "none";
    std::erase_if(call.arguments, [&](const Argument& argument) {
      const bool may_have_rows = call.op.starts_with("binary") || call.op == "huber_loss";
      return may_have_rows && argument.name.ends_with("weight");
    });
    if (rank < 2) return {};
    return {"input", "target", "teacher_input", "mask", "anchor", "positive", "negative"};
  }
  if (call.op != "embedding" && rank == 1) return {};
  return {"input", "target", "per_sample_weights"};
}

void ExpectRowsToGiveTheSameAloneAndInABatch(TestEngine& engine) {
  for (const char* op :
       {"cross_entropy", "kl_div", "embedding", "embedding_bag", "linear", "nll_loss", "huber_loss",
        "binary_cross_entropy_with_logits", "triplet_margin_loss", "linear_cross_entropy",
        "linear_kl_div", "linear_log_probs"}) {
    int compared = 0;
    for (uint64_t seed = 1000; seed < 1000 + kCallsPerOp; ++seed) {
      RandomCalls random(seed);
      Call call = random.Make(op);
      const std::vector<std::string> batched = BatchedArguments(call);
      const auto& input = std::get<InlineTensor>(call.arguments[0].source);
      if (batched.empty() || input.shape[0] < 2) continue;
      call.grad_output.reset();
      call.wrt.assign(IsFloat(input.dtype) ? 1 : 0, call.arguments[0].name);
      const Answer batch = *engine.Compute(call);
      for (const int64_t row : {int64_t{0}, input.shape[0] / 2, input.shape[0] - 1}) {
        const Answer alone = *engine.Compute(OneRowOf(call, batched, row));
        for (const auto& [name, bytes] : alone.bytes) {
          if (name.starts_with("extra.")) continue;
          ASSERT_TRUE(batch.bytes.at(name).substr(row * bytes.size(), bytes.size()) == bytes)
              << name << " of row " << row << ", seed " << seed << ": " << Describe(call);
          ++compared;
        }
      }
    }
    EXPECT_GT(compared, 50) << op;
  }
}

TEST(SameBits, ARowGivesTheSameAloneAndInABatch) {
  TestEngine engine(CpuDevices({.threads = 2}));
  ExpectRowsToGiveTheSameAloneAndInABatch(engine);
}

TEST(SameBits, ARowGivesTheSameAloneAndInABatchOnAGpu) {
  if (CountGpus().count == 0) GTEST_SKIP() << CountGpus().why_none;
  TestEngine engine(RealDevices(), "cuda:0");
  ExpectRowsToGiveTheSameAloneAndInABatch(engine);
}

}  // namespace
}  // namespace lossd::server
