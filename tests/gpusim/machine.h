// The simulated GPUs, and what the runtime's functions share.

#ifndef LOSSD_TESTS_GPUSIM_MACHINE_H_
#define LOSSD_TESTS_GPUSIM_MACHINE_H_

#include <cuda_runtime_api.h>

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/global_memory.h"
#include "tests/gpusim/stream.h"

namespace gpusim {

inline constexpr size_t kDeviceBytes = size_t{16} << 30;

struct Device {
  // Whether the folder GPUSIM_FAULTS has the file `<fault>.<ordinal>`.
  bool Suffers(const char* fault) const;

  // Throws one, if the device suffers from "sticky".
  void InjectStickyError() const;

  // Throws the sticky error, if there is one.
  void CheckAlive() const;

  // Runs `work` unless the device has failed. A Fault becomes its sticky error.
  void Attempt(const std::function<void()>& work);

  // It lasts as long as the machine.
  cudaStream_t NewStream();
  std::vector<cudaStream_t> Streams();

  // The GPU's own number, which is the same in every process.
  int Serial() const;

  int ordinal = 0;
  std::atomic<cudaError_t> sticky_error = cudaSuccess;
  std::atomic<size_t> used_bytes = 0;
  std::atomic<int64_t> pooled_bytes = 0;
  std::atomic<bool> waits_block = false;
  std::atomic<bool> trimmed = false;  // Since the last allocation.
  std::atomic<uint64_t> peers = 0;    // A bit for each device that may use this one's pool.

 private:
  std::mutex mutex_;
  std::vector<cudaStream_t> streams_;
};

class Machine {
 public:
  // GPUSIM_DEVICES devices, or one. It is never destroyed, since programs free memory at exit.
  static Machine& Get();

  int device_count() const { return static_cast<int>(devices_.size()); }
  Device& device(int ordinal);

  // The calling thread's, which must not have failed.
  Device& Current();
  void SetCurrent(int ordinal);

  bool counts_traffic() const { return counts_traffic_; }
  void AddTraffic(const Traffic& traffic);
  Traffic TakeTraffic();

  GlobalMemory& memory() { return memory_; }

 private:
  Machine();

  std::deque<Device> devices_;
  GlobalMemory memory_;
  std::mutex traffic_mutex_;
  Traffic traffic_;
  int log_ = -1;  // The file that GPUSIM_LOG names.
  std::atomic<bool> counts_traffic_ = false;
};

// Devices are joined in pairs, so that four have both kinds of neighbour.
bool AreJoined(int a, int b);

// Logs a fault, and returns its code.
cudaError_t Report(const Fault& fault);

// The body of a runtime function, which fails by throwing.
template <class Body>
cudaError_t Call(Body body) {
  try {
    body();
    return cudaSuccess;
  } catch (const Fault& fault) {
    return Report(fault);
  }
}

inline void Require(bool condition, cudaError_t code, const char* problem) {
  if (!condition) throw Fault(code, problem);
}

}  // namespace gpusim

// CUDA's handles point to these. A destroyed one stays, so that its use can be refused.

struct CUstream_st {  // NOLINT(readability-identifier-naming)
  // Refuses a destroyed stream, a failed device, and the default stream, which orders too much.
  static CUstream_st& Of(cudaStream_t handle);

  // Runs it late, as an attempt of the device.
  void Enqueue(std::function<void()> work);

  gpusim::Device* device;
  gpusim::Stream queue;
  std::atomic<bool> destroyed = false;
};

#endif  // LOSSD_TESTS_GPUSIM_MACHINE_H_
