// Prints a table of the CUDA kernels. On hardware it gives their speed, beside a copy's. On the
// simulator, whose speed means nothing, it counts their bytes, instructions and launches, and fails
// if one passes its bound.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <regex>

#include "bench/kernel_workloads.h"
#include "tests/gpusim/control.h"

namespace lossd::kernels {
namespace {

// Prints a bound as a cell, and returns whether it holds. A bound of 0 is none.
bool PrintBound(double bound, bool holds) {
  if (bound > 0) std::printf(" %g%s", bound, holds ? "" : ", missed");
  std::printf(" |");
  return bound == 0 || holds;
}

bool CountTraffic(GpuBackend& gpu, const gpusim::Control& simulator) {
  constexpr int64_t kElements = 1 << 20;
  constexpr double kMostWaste = 1.35;  // A tensor that is moved element by element exceeds it.
  std::puts("| Work | Bytes | In sectors | Bound | Instructions | Bound | Launches | Bound |");
  std::puts("| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |");
  gpu.Pretend(132);  // As many multiprocessors as an H100 has.
  bool within = true;
  for (const KernelWorkload& workload : KernelWorkloads()) {
    const Prepared work = workload.prepare(gpu, kElements);
    gpu.Wait();
    simulator.take_traffic();
    gpu.Run(work.kernel);
    gpu.Clear();
    const gpusim::Traffic traffic = simulator.take_traffic();
    const auto over = [](int64_t count, int64_t unit) {
      return static_cast<double>(count) / static_cast<double>(unit);
    };
    const double bytes = over(traffic.bytes, work.least_bytes);
    const double sectors = over(traffic.sector_bytes, work.least_bytes);
    const double instructions = over(traffic.instructions, work.elements);
    const auto launches = static_cast<int>(traffic.launches);
    const Bounds& most = workload.bounds;
    std::printf("| %s | %.2f | %.2f |", workload.name.c_str(), bytes, sectors);
    // Far below the least, the count or the least would be wrong.
    within &= PrintBound(most.traffic, bytes > 0.99 && bytes <= most.traffic &&
                                           (!workload.coalesced || sectors < kMostWaste * bytes));
    std::printf(" %.*f |", instructions < 10 ? 2 : 1, instructions);
    within &= PrintBound(most.instructions, instructions > 0 && instructions <= most.instructions);
    std::printf(" %d |", launches);
    within &= PrintBound(most.launches, launches <= most.launches);
    std::puts("");
  }
  return within;
}

// Of several launches in a row, so that the wait at their end counts for little.
double SecondsEach(GpuBackend& gpu, const std::function<void()>& launch) {
  constexpr int kLaunches = 10;
  gpu.Wait();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kLaunches; ++i) launch();
  gpu.Wait();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
         kLaunches;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void Time(GpuBackend& gpu, int64_t elements, const std::regex& names) {
  constexpr int kTurns = 7;
  const size_t copy_size = elements * sizeof(float);
  std::printf("%s\n\n| Work | ms | GB/s of the least bytes | Share of a copy's | TFLOP/s |\n",
              gpu.name().c_str());
  std::puts("| --- | ---: | ---: | ---: | ---: |");
  for (const KernelWorkload& workload : KernelWorkloads()) {
    if (!std::regex_search(workload.name, names)) continue;
    const Prepared work = workload.prepare(gpu, elements);
    std::byte* const copy = gpu.Allocate(2 * copy_size);
    const auto bytes = static_cast<double>(work.least_bytes);
    std::vector<double> times;
    std::vector<double> shares;
    for (int turn = 0; turn < kTurns; ++turn) {
      const double copy_time = SecondsEach(gpu, [&] {
        CheckCuda(cudaMemcpyAsync(copy, copy + copy_size, copy_size, cudaMemcpyDeviceToDevice,
                                  gpu.stream()));
      });
      times.push_back(SecondsEach(gpu, [&] { gpu.Run(work.kernel); }));
      shares.push_back(bytes / times.back() / (2.0 * static_cast<double>(copy_size) / copy_time));
    }
    gpu.Clear();
    const double seconds = Median(times);
    std::printf("| %s | %.3f | %.0f | %.0f%% |", workload.name.c_str(), seconds * 1e3,
                bytes / seconds / 1e9, 100 * Median(shares));
    if (work.flops > 0) std::printf(" %.1f", static_cast<double>(work.flops) / seconds / 1e12);
    std::puts(" |");
  }
}

}  // namespace
}  // namespace lossd::kernels

// kernel_meter [ELEMENTS [NAMES]]: the size of the timed tensors, and a regular expression that
// picks the work. With an argument, even the simulator is timed.
int main(int argc, char** argv) {
  constexpr int64_t kPastEveryCache = 128 << 20;
  try {
    lossd::kernels::GpuBackend gpu(0);
    if (const gpusim::Control* simulator = gpusim::FindControl();
        simulator != nullptr && argc == 1) {
      return lossd::kernels::CountTraffic(gpu, *simulator) ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    lossd::kernels::Time(gpu, argc > 1 ? std::stoll(argv[1]) : kPastEveryCache,
                         std::regex(argc > 2 ? argv[2] : ""));
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
