#include "server/devices/self_test.h"

#include <algorithm>
#include <cstddef>
#include <future>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/digest.h"
#include "common/macros.h"

namespace lossd::server {
namespace {

constexpr uint64_t kKnownDigest = 0x7f05c4f4a8c58432;

constexpr int64_t kRows = 3;
constexpr int64_t kClasses = 1100;  // Two tiles, the second ending in a short vector.
constexpr int64_t kCount = kRows * kClasses;

struct Memory {
  float logits[kCount];
  float probabilities[kCount];
  float losses[kRows];
  float gradient[kCount];
  uint16_t bfloat16_gradient[kCount];
  uint16_t float16_gradient[kCount];
  float tile_sums[4];
  float product[kRows * kRows];
  float subnormals[kRows];
  int64_t first_bad;
  float steps[kRows];
  float exact_product[kRows * kRows];
  // Each backend has its own form for these, so they come last, and stay out of the digest.
  alignas(16) uint16_t integers[kernels::Rounded{.lines = kRows, .depth = kClasses}.slice_size()];
};

// `memory` is on the device: this only takes the addresses of its parts.
std::vector<Kernel> TestKernels(Memory* memory) {
  using kernels::Distribution;
  const kernels::Upstream upstream = {{memory->probabilities}};
  const kernels::Rounded rounded = {memory->integers, memory->steps, kRows, kClasses};
  return {
      kernels::Fill{memory, sizeof(Memory), 1, 0},
      kernels::Generate{{memory->logits}, kCount, Distribution::kNormal, 1, 0.0F, 4.0F},
      kernels::Generate{{memory->probabilities}, kCount, Distribution::kUniform, 2, 0.0F, 0.002F},
      kernels::Generate{{memory->subnormals}, kRows, Distribution::kUniform, 3, 0.0F, 1e-40F},
      kernels::CrossEntropy{.logits = {memory->logits},
                            .outer = kRows,
                            .classes = kClasses,
                            .probabilities = {memory->probabilities},
                            .smoothing = 0.1F,
                            .upstream = upstream,
                            .losses = memory->losses,
                            .grad_logits = {memory->gradient}},
      kernels::ElementwiseLoss{.input = {memory->logits},
                               .target = {memory->probabilities},
                               .count = kCount,
                               .upstream = upstream,
                               .tile_sums = memory->tile_sums,
                               .grad_input = {memory->bfloat16_gradient, DType::kBfloat16},
                               .grad_target = {memory->float16_gradient, DType::kFloat16},
                               .first_bad = &memory->first_bad},
      kernels::Product{.left = {{memory->logits}, kClasses, 1},
                       .right = {{memory->gradient}, 1, kClasses},
                       .rows = kRows,
                       .columns = kRows,
                       .depth = kClasses,
                       .out = {memory->product}},
      kernels::RoundLines{.in = {{memory->logits}, kClasses, 1}, .out = rounded, .dithers = true},
      kernels::ExactProduct{
          .left = rounded, .right = rounded, .out = {memory->exact_product}, .out_stride = kRows},
  };
}

}  // namespace

Status RunSelfTest(Device& device) {
  LOSSD_ASSIGN_OR_RETURN(const BufferPtr memory, device.ReserveAndAllocate(sizeof(Memory)));
  const std::vector<Kernel> kernels = TestKernels(reinterpret_cast<Memory*>(memory->address()));
  int64_t scratch_bytes = 0;
  for (const Kernel& kernel : kernels) {
    scratch_bytes = std::max(scratch_bytes, device.ScratchBytes(kernel));
  }
  LOSSD_ASSIGN_OR_RETURN(const BufferPtr scratch, device.ReserveAndAllocate(scratch_bytes));

  std::packaged_task<Status(Stream&)> work([&](Stream& stream) {
    for (const Kernel& kernel : kernels)
      stream.Launch(kernel, {scratch->address(), static_cast<size_t>(scratch_bytes)});
    return stream.Finish();
  });
  std::future<Status> finished = work.get_future();
  device.Submit(std::move(work));
  LOSSD_RETURN_IF_ERROR(finished.get());

  LOSSD_ASSIGN_OR_RETURN(const SharedBytes bytes,
                         device.Download(memory, 0, offsetof(Memory, integers)));
  const uint64_t digest = Digest(bytes.bytes);
  if (digest == kKnownDigest) return Ok{};
  return Violation{
      .reason = reason::kDeviceFailed,
      .message = absl::StrFormat("%s (%s) failed its self-test: its digest is %016x, not %016x.",
                                 device.name(), device.Description(), digest, kKnownDigest),
      .fix = "build without fast-math flags; if the build is sound, suspect the hardware."};
}

}  // namespace lossd::server
