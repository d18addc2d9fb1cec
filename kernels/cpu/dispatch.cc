// This and scratch.cc, unlike the rest of the folder, are compiled for any processor.

#include <hwy/targets.h>

#include <array>

#include "kernels/host_kernels.h"

namespace lossd::kernels {

// Only those of the machine's architecture are built.
namespace avx512 {
extern const HostKernels kKernels;
}
namespace avx512_vnni {
void RunExactProduct(const ExactProduct& args, Range rows, Range columns, float* scratch);
}
namespace avx2 {
extern const HostKernels kKernels;
}
namespace neon {
extern const HostKernels kKernels;
}

const HostKernels* const* SupportedKernels() {
  static const auto kSupported = [] {
    std::array<const HostKernels*, 4> supported = {};
    size_t count = 0;
#if HWY_ARCH_X86_64
    const auto offer = [&](int64_t target, const HostKernels& kernels) {
      if ((hwy::SupportedTargets() & target) != 0) supported.at(count++) = &kernels;
    };
    // Without VNNI, Intel's processors multiply integers no faster than floats.
    static HostKernels widest = avx512::kKernels;
    if ((hwy::SupportedTargets() & HWY_AVX3_DL) != 0)
      widest.exact_product = avx512_vnni::RunExactProduct;
    offer(HWY_AVX3, widest);
    offer(HWY_AVX2, avx2::kKernels);
#elif HWY_ARCH_ARM_A64
    supported.at(count++) = &neon::kKernels;  // Every 64-bit Arm has it.
#endif
    supported.at(count) = &ReferenceKernels();
    return supported;
  }();
  return kSupported.data();
}

}  // namespace lossd::kernels
