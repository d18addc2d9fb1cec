#ifndef LOSSD_SERVER_DEVICES_CPU_STREAM_H_
#define LOSSD_SERVER_DEVICES_CPU_STREAM_H_

#include "kernels/host_kernels.h"
#include "server/devices/device.h"
#include "server/devices/thread_team.h"

namespace lossd::server {

// Runs each kernel as it is launched, split over a team of threads.
class CpuStream final : public Stream {
 public:
  CpuStream(const kernels::HostKernels& kernels, int threads) : kernels_(kernels), team_(threads) {}

  void Launch(const Kernel& kernel, Scratch scratch) override {
    LaunchCancellable(kernel, scratch, {});
  }
  void LaunchCancellable(const Kernel& kernel, Scratch scratch,
                         const Cancellation& cancellation) override;
  void ReadWord(const int64_t* from, int64_t& to) override { to = *from; }
  Status Finish() override { return Ok{}; }

  // Thread-safe.
  int64_t ScratchBytes(const Kernel& kernel) const;

 private:
  const kernels::HostKernels& kernels_;
  ThreadTeam team_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_CPU_STREAM_H_
