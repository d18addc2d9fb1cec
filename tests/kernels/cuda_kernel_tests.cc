// Holds every CUDA kernel, on every GPU, to the reference's bits; exact products with and without
// tensor cores, so it fails where those are not in use. It uses no test framework, so
// that it builds with only nvcc and CMake.
//
//   cuda_kernel_tests [SUITE]

#include <algorithm>
#include <iostream>

#include "tests/gpusim/control.h"
#include "tests/kernels/gpu_backend.h"
#include "tests/kernels/host_backend.h"
#include "tests/kernels/suites.h"

namespace lossd::kernels {
namespace {

bool Agree(const Suite& suite, int seed, GpuBackend& gpu) {
  HostBackend reference(ReferenceKernels());
  const std::vector<Bytes> expected = suite.Results(seed, reference);
  const std::vector<Bytes> actual = suite.Results(seed, gpu);
  for (size_t block = 0; block < expected.size(); ++block) {
    const auto differs = std::ranges::mismatch(expected[block], actual[block]).in1;
    if (differs == expected[block].end()) continue;
    std::cout << suite.name << ", seed " << seed << ", on " << gpu.name() << ": block " << block
              << " differs from byte " << differs - expected[block].begin() << " of "
              << expected[block].size() << '\n';
    return false;
  }
  return true;
}

// Else their results would be the float32 kernel's, and prove nothing.
bool TookEveryProduct(const GpuBackend& gpu) {
  if (gpu.tensor_cores().IsInUse() && gpu.tensor_cores().declined() == 0) return true;
  std::cout << gpu.name() << " has " << gpu.tensor_cores().Description() << '\n';
  return false;
}

// A head's shapes get other algorithms than small ones, and would take the reference too long.
bool AgreesOnALargeProduct(int ordinal) {
  GpuBackend gpu(ordinal);
  const int64_t side = gpusim::FindControl() != nullptr ? 128 : kBlock;
  bool agrees = true;
  for (const int64_t depth : {kExactSegment, 1105}) {
    std::vector<Bytes> results[2];
    for (const bool uses : {false, true}) {
      gpu.UseTensorCores(uses);
      Case one(1, gpu);
      RunHardProduct(one, 2 * side, side, depth);
      results[uses ? 1 : 0] = one.Finish();
    }
    agrees = agrees && results[0] == results[1];
  }
  std::cout << gpu.name() << ", " << gpu.tensor_cores().Description() << ": large products are "
            << (agrees ? "exact\n" : "NOT exact\n");
  return TookEveryProduct(gpu) && agrees;
}

// On hardware each GPU runs every case. Simulated ones are alike, and share them.
int Failures(const Suite& suite, int gpus) {
  constexpr int kSizes[] = {1, 132, 1, 8, 2};  // Small ones make the grids loop.
  const bool shares = gpusim::FindControl() != nullptr;
  int failures = 0;
  for (int ordinal = 0; ordinal < gpus; ++ordinal) {
    GpuBackend gpu(ordinal);
    for (int seed = shares ? ordinal : 0; seed < suite.cases; seed += shares ? gpus : 1) {
      gpu.Pretend(kSizes[seed % std::size(kSizes)]);
      if (!Agree(suite, seed, gpu)) ++failures;
      if (!suite.name.starts_with("exact")) continue;
      gpu.UseTensorCores(false);
      if (!Agree(suite, seed, gpu)) ++failures;
      gpu.UseTensorCores(true);
    }
    if (suite.name.starts_with("exact") && !TookEveryProduct(gpu)) ++failures;
  }
  std::cout << suite.name << ": " << suite.cases << " cases, " << failures << " failed\n"
            << std::flush;
  return failures;
}

bool Passes(const std::string& only) {
  int gpus = 0;
  CheckCuda(cudaGetDeviceCount(&gpus));
  int failures = 0;
  for (int ordinal = 0; ordinal < gpus && only.empty(); ++ordinal) {
    if (!AgreesOnALargeProduct(ordinal)) ++failures;
  }
  bool ran = false;
  for (const Suite& suite : AllSuites()) {
    if (!only.empty() && suite.name != only) continue;
    failures += Failures(suite, gpus);
    ran = gpus > 0;
  }
  if (const gpusim::Control* simulator = gpusim::FindControl();
      simulator != nullptr && only.empty()) {
    failures += simulator->report_unused_kernels();
  }
  if (!ran) std::cout << "No case ran.\n";
  return ran && failures == 0;
}

}  // namespace
}  // namespace lossd::kernels

int main(int argc, char** argv) {
  try {
    return lossd::kernels::Passes(argc > 1 ? argv[1] : "") ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
