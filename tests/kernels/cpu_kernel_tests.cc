// Holds the CPU's kernels to the pinned digests. It needs no library, so that it can be built for
// another processor and run under an emulator.
//
//   cpu_kernel_tests [INSTRUCTION_SET]

#include <cinttypes>
#include <cstdio>
#include <exception>

#include "common/digest.h"
#include "tests/kernels/host_backend.h"
#include "tests/kernels/suites.h"

namespace lossd::kernels {
namespace {

int Failures(const HostKernels& kernels) {
  HostBackend backend(kernels);
  int failures = 0;
  for (const Suite& suite : AllSuites()) {
    uint64_t digest = kEmptyDigest;
    for (int seed = 0; seed < suite.cases; ++seed) {
      for (const Bytes& block : suite.Results(seed, backend)) digest = Digest(block, digest);
    }
    if (digest == suite.digest) continue;
    std::printf("%s: %s has the digest 0x%016" PRIx64 "\n", kernels.name, suite.name.c_str(),
                digest);
    ++failures;
  }
  std::printf("%s: %zu suites, %d failed\n", kernels.name, AllSuites().size(), failures);
  return failures;
}

}  // namespace
}  // namespace lossd::kernels

int main(int argc, char** argv) try {
  int ran = 0;
  int failures = 0;
  for (const auto* const* form = lossd::kernels::SupportedKernels(); *form != nullptr; ++form) {
    if (argc > 1 && std::string(argv[1]) != (*form)->name) continue;
    failures += lossd::kernels::Failures(**form);
    ++ran;
  }
  if (ran == 0) std::puts("This processor does not have that instruction set.");
  return ran > 0 && failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::puts(error.what());
  return EXIT_FAILURE;
}
