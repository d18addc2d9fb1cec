#include "tests/gpusim/machine.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace gpusim {
namespace {

thread_local int current_device = 0;

}  // namespace

bool Device::Suffers(const char* fault) const {
  const char* const folder = std::getenv("GPUSIM_FAULTS");
  if (folder == nullptr) return false;
  return access((std::string(folder) + "/" + fault + "." + std::to_string(ordinal)).c_str(),
                F_OK) == 0;
}

void Device::InjectStickyError() const {
  Require(!Suffers("sticky"), cudaErrorECCUncorrectable, "an injected sticky error");
}

void Device::CheckAlive() const {
  if (sticky_error != cudaSuccess) throw Fault(sticky_error, "");
}

void Device::Attempt(const std::function<void()>& work) {
  if (sticky_error != cudaSuccess) return;
  try {
    work();
  } catch (const Fault& fault) {
    std::fprintf(stderr, "gpusim: device %d failed: %s\n", ordinal, fault.what());
    sticky_error = fault.code;
  }
}

cudaStream_t Device::NewStream() {
  const std::lock_guard lock(mutex_);
  return streams_.emplace_back(new CUstream_st{this});
}

std::vector<cudaStream_t> Device::Streams() {
  const std::lock_guard lock(mutex_);
  return streams_;
}

int Device::Serial() const {
  const char* const first = std::getenv("GPUSIM_FIRST");
  return ordinal + (first == nullptr ? 0 : std::atoi(first));
}

Machine::Machine() {
  if (const char* const log = std::getenv("GPUSIM_LOG"))
    log_ = open(log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  const char* const count = std::getenv("GPUSIM_DEVICES");
  for (int ordinal = 0; ordinal < (count == nullptr ? 1 : std::min(64, std::atoi(count)));
       ++ordinal) {
    devices_.emplace_back().ordinal = ordinal;
  }
}

Machine& Machine::Get() {
  static auto* const kMachine = new Machine;
  return *kMachine;
}

Device& Machine::device(int ordinal) {
  Require(ordinal >= 0 && ordinal < device_count(), cudaErrorInvalidDevice,
          "there is no such device");
  return devices_[ordinal];
}

Device& Machine::Current() {
  device(current_device).CheckAlive();
  return devices_[current_device];
}

void Machine::SetCurrent(int ordinal) { current_device = device(ordinal).ordinal; }

void Machine::AddTraffic(const Traffic& traffic) {
  const std::lock_guard lock(traffic_mutex_);
  traffic_.bytes += traffic.bytes;
  traffic_.sector_bytes += traffic.sector_bytes;
  traffic_.peer_bytes += traffic.peer_bytes;
  traffic_.instructions += traffic.instructions;
  traffic_.launches += traffic.launches;
  traffic_.waits += traffic.waits;
  traffic_.spinning_waits += traffic.spinning_waits;
  traffic_.copies += traffic.copies;
  traffic_.host_bytes += traffic.host_bytes;
  traffic_.allocations += traffic.allocations;
  if (log_ < 0) return;
  dprintf(log_, "%" PRId64 " %" PRId64 " %" PRId64 " %" PRId64 " %" PRId64 "\n", traffic.launches,
          traffic.waits, traffic.copies, traffic.allocations, traffic.host_bytes);
}

Traffic Machine::TakeTraffic() {
  const std::lock_guard lock(traffic_mutex_);
  counts_traffic_ = true;
  return std::exchange(traffic_, {});
}

cudaError_t Report(const Fault& fault) {
  if (*fault.what() != '\0') std::fprintf(stderr, "gpusim: %s\n", fault.what());
  return fault.code;
}

}  // namespace gpusim

CUstream_st& CUstream_st::Of(cudaStream_t handle) {
  gpusim::Require(handle != nullptr && !handle->destroyed, cudaErrorInvalidResourceHandle,
                  "the stream is destroyed, or is the default one");
  handle->device->CheckAlive();
  return *handle;
}

void CUstream_st::Enqueue(std::function<void()> work) {
  queue.Enqueue([this, work = std::move(work)] { device->Attempt(work); });
}
