#ifndef LOSSD_TESTS_GPUSIM_EXECUTOR_H_
#define LOSSD_TESTS_GPUSIM_EXECUTOR_H_

#include <vector_types.h>

#include <vector>

#include "tests/gpusim/code.h"
#include "tests/gpusim/global_memory.h"

namespace gpusim {

struct Launch {
  const Kernel* kernel;
  dim3 blocks;
  dim3 threads;
  size_t dynamic_shared_bytes;
  std::vector<std::byte> parameters;
};

// Throws a Fault if a GPU would refuse the launch.
void CheckLimits(const Launch& launch);

// Runs the blocks one at a time, last first, since a kernel may rely on no order. Throws a Fault
// that names the kernel and the instruction. Returns the instructions that its warps issued.
int64_t Execute(const Launch& launch, GlobalView& global);

}  // namespace gpusim

#endif  // LOSSD_TESTS_GPUSIM_EXECUTOR_H_
