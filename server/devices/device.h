// The seam between the server and hardware. Nothing above it may assume that the host can touch a
// device's memory, or that a kernel has run when its launch returns.

#ifndef LOSSD_SERVER_DEVICES_DEVICE_H_
#define LOSSD_SERVER_DEVICES_DEVICE_H_

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "common/descriptor.h"
#include "common/files.h"
#include "kernels/kernel.h"
#include "lossd/error.h"
#include "server/devices/cancellation.h"
#include "server/devices/memory_budget.h"

namespace lossd::server {

using kernels::Kernel;

class Device;

// Of every buffer, and of every piece of a workspace.
inline constexpr int64_t kDeviceAlignment = 256;

constexpr int64_t Aligned(int64_t bytes) {
  return (bytes + kDeviceAlignment - 1) / kDeviceAlignment * kDeviceAlignment;
}

// Memory on a device, which starts with arbitrary contents.
struct Buffer {
  // For kernels only. Never null, even with no bytes.
  std::byte* address() const { return static_cast<std::byte*>(memory.get()); }
  int64_t size() const { return reservation.bytes(); }

  Device* device = nullptr;
  Reservation reservation;
  std::shared_ptr<void> memory;      // Is freed before its bytes can be reserved again.
  std::vector<std::byte> preloaded;  // The host's copy, if Stream::Preload has made one.
};

using BufferPtr = std::shared_ptr<Buffer>;

struct BufferRange {
  BufferPtr buffer;
  int64_t offset = 0;
  int64_t size = buffer->size() - offset;
};

// Device memory that a kernel may use as it likes.
using Scratch = std::span<std::byte>;

// The same on every device: what one CPU thread needs.
int64_t LeastScratchBytes(const Kernel& kernel);

// An ordered queue of kernels.
class Stream {
 public:
  virtual ~Stream() = default;

  // The kernel runs after those before it, at any time up to the end of Finish; keep its buffers
  // until then. They must have been allocated before the first launch since the last Finish.
  // `scratch` has Device::ScratchBytes(kernel) bytes; a cross entropy or a product
  // makes do with LeastScratchBytes(kernel), at a cost in speed.
  virtual void Launch(const Kernel& kernel, Scratch scratch) = 0;

  // As Launch, but a cancellation may leave the kernel unfinished. Those launched this way after it
  // then do not run, so none reads what it failed to write.
  virtual void LaunchCancellable(const Kernel& kernel, Scratch scratch,
                                 const Cancellation& /*cancellation*/) {
    Launch(kernel, scratch);
  }

  // By the end of Finish, `to` has the word as the kernels so far leave it. It costs no other wait.
  virtual void ReadWord(const int64_t* from, int64_t& to) = 0;

  // Says that the buffer is to be downloaded after Finish, and is never written again. A small one
  // may then come with that wait.
  virtual void Preload(Buffer& /*buffer*/) {}

  // Waits for every kernel, and reports the first failure.
  virtual Status Finish() = 0;
};

// Thread-safe. Destruction waits for the submitted work. Buffers may be freed after it.
class Device {
 public:
  using Work = absl::AnyInvocable<void(Stream&)>;

  Device(std::string name, int64_t memory_limit);
  virtual ~Device() = default;

  const std::string& name() const { return name_; }
  MemoryBudget& memory() const { return *memory_; }
  virtual std::string Description() const = 0;

  // Once this is DEVICE_FAILED, it stays so, and the device and its memory are lost.
  virtual Status Health() const = 0;
  bool IsHealthy() const { return Health().ok(); }

  // Calls that were placed here and have not ended. One counts while its token lives.
  int64_t active_calls() const { return active_calls_->load(); }
  std::shared_ptr<void> CountCall();

  // Whether its kernels can work on any memory of this process.
  virtual bool UsesHostMemory() const { return false; }

  // Turns a reservation from this device's budget into memory: into `memory`, if that is given.
  Result<BufferPtr> Allocate(Reservation reservation, std::shared_ptr<void> memory = nullptr);
  Result<BufferPtr> ReserveAndAllocate(int64_t bytes);
  // For a resident or its state, which must leave other jobs the room for their gradients.
  Result<BufferPtr> AllocateToStay(int64_t bytes);

  // Takes `bytes` before it returns; later work and downloads see them. Neither this nor Download
  // waits for a kernel, so an RPC thread may call them, for a chunk at a time.
  virtual Status Upload(ByteSpan bytes, const Buffer& to, int64_t offset) = 0;

  // Reads what finished kernels wrote. The result may be a view of the buffer, and then keeps it.
  virtual Result<SharedBytes> Download(const BufferPtr& from, int64_t offset, int64_t size) = 0;

  // Copies what finished kernels of any device wrote. It takes time, so call it from a task.
  virtual Status Copy(const BufferRange& from, const Buffer& to, int64_t offset);

  // As Copy, but like an upload it may end later, so it is only for memory that Import has mapped.
  virtual Status CopyFromImport(const BufferRange& from, const Buffer& to) {
    return Copy(from, to, 0);
  }

  // By which other processes know a GPU. Empty for a device that can import nothing.
  virtual std::string Uuid() const { return ""; }

  // Maps memory of this device that another process has exported, and which no budget counts. Null
  // if it cannot.
  virtual std::shared_ptr<void> Import(const Descriptor& /*file*/, int64_t /*bytes*/) {
    return nullptr;
  }

  // The buffer itself if it is here, else a copy. Call it from a task.
  Result<BufferPtr> Bring(const BufferPtr& from);

  virtual int64_t ScratchBytes(const Kernel& kernel) const = 0;

  // Never blocks. Work starts in order, on the device's own thread, and may wait there. All that
  // serves a request comes by way of runtime/phase.h.
  virtual void Submit(Work work) = 0;

  // Runs work on this thread, if the device is idle and can. That spares two thread wake-ups.
  virtual bool TryRunHere(absl::FunctionRef<void(Stream&)> /*work*/) { return false; }

 private:
  // Null if there is no memory, or if the device has failed.
  virtual std::shared_ptr<void> AllocateBytes(int64_t bytes) = 0;

  const std::string name_;
  const std::shared_ptr<MemoryBudget> memory_;
  const std::shared_ptr<std::atomic<int64_t>> active_calls_;
};

// Calls take(bytes) for each piece of a buffer, in order. It takes time.
Status ReadPieces(const BufferRange& range, absl::FunctionRef<Status(ByteSpan)> take);

// The DEVICE_FAILED of a device whose trouble is `cause`.
Violation DeviceFailure(const std::string& device, const std::string& cause);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_DEVICE_H_
