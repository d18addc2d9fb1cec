// CUDA's functions for memory and copies.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>

#include "tests/gpusim/machine.h"

namespace gpusim {
namespace {

// Blocks that were given out and not yet taken back, by address. Thread-safe.
class Blocks {
 public:
  struct Block {
    size_t size;
    Device* device;
  };

  void Add(const void* address, Block block) {
    const std::lock_guard lock(mutex_);
    blocks_[reinterpret_cast<uintptr_t>(address)] = block;
  }

  Block Remove(const void* address) {
    const std::lock_guard lock(mutex_);
    const auto node = blocks_.extract(reinterpret_cast<uintptr_t>(address));
    Require(!node.empty(), cudaErrorInvalidValue, "the memory is not allocated");
    return node.mapped();
  }

  // The device of the block that has these bytes.
  std::optional<const Device*> Holder(const void* address, size_t size) {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    const std::lock_guard lock(mutex_);
    auto after = blocks_.upper_bound(begin);
    if (after == blocks_.begin()) return std::nullopt;
    --after;
    if (begin + size > after->first + after->second.size) return std::nullopt;
    return after->second.device;
  }

 private:
  std::mutex mutex_;
  std::map<uintptr_t, Block> blocks_;
};

Blocks& DeviceBlocks() {
  static auto* const kBlocks = new Blocks;
  return *kBlocks;
}

Blocks& PinnedBlocks() {
  static auto* const kBlocks = new Blocks;
  return *kBlocks;
}

// One end of a copy: a device's memory, or with no device the host's.
struct End {
  void Check(size_t size) const {
    Require(device != nullptr || PinnedBlocks().Holder(address, size).has_value(),
            cudaErrorInvalidValue,
            "the host's memory is not pinned, so the copy could not overlap other work");
  }

  // Calls use(bytes), while the memory cannot go.
  template <class Use>
  void With(size_t size, Use use) const {
    Check(size);
    if (device == nullptr) return use(static_cast<std::byte*>(const_cast<void*>(address)));
    GlobalView view(Machine::Get().memory(), device->ordinal);
    use(view.Bytes(reinterpret_cast<uintptr_t>(address), size));
  }

  const void* address;
  const Device* device;
};

void EnqueueCopy(CUstream_st& stream, End to, End from, size_t size) {
  if (size == 0) return;
  to.Check(size);
  from.Check(size);
  const bool uses_host = to.device == nullptr || from.device == nullptr;
  Machine::Get().AddTraffic(
      {.copies = 1, .host_bytes = uses_host ? static_cast<int64_t>(size) : 0});
  stream.Enqueue([=, device = stream.device] {
    device->InjectStickyError();
    to.With(size, [&](std::byte* out) {
      from.With(size, [&](const std::byte* in) { std::memcpy(out, in, size); });
    });
  });
}

// The device that has a copy's source, which must be open to `reader`.
const Device& SourceOf(const void* from, size_t size, const Device& reader) {
  const auto mapped = Machine::Get().memory().At(reinterpret_cast<uintptr_t>(from));
  const bool is_mapped = mapped != nullptr && mapped->needs_grant;
  const Device& source = is_mapped ? Machine::Get().device(mapped->device)
                                   : *DeviceBlocks().Holder(from, size).value_or(&reader);
  source.CheckAlive();
  const uint64_t readers = is_mapped ? mapped->grants : source.peers;
  Require(&source == &reader || (readers >> reader.ordinal & 1) != 0, cudaErrorPeerAccessNotEnabled,
          "wrong device: the source is not open to the peer");
  return source;
}

}  // namespace

bool AreJoined(int a, int b) {
  return (a ^ b) == 1 || (a != b && Machine::Get().device(0).Suffers("all_peers"));
}

}  // namespace gpusim

using gpusim::Call;
using gpusim::Device;
using gpusim::Machine;
using gpusim::Require;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return Call([&] {
    *free = gpusim::kDeviceBytes - Machine::Get().Current().used_bytes;
    *total = gpusim::kDeviceBytes;
  });
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  return Call([&] { *pool = reinterpret_cast<cudaMemPool_t>(&Machine::Get().device(device)); });
}

// A pool counts all freed memory as kept, until it is trimmed, whatever its settings.
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr /*attribute*/,
                                    void* /*value*/) {
  return Call([&] { reinterpret_cast<Device*>(pool)->CheckAlive(); });
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t /*kept*/) {
  return Call([&] {
    reinterpret_cast<Device*>(pool)->trimmed = true;
    reinterpret_cast<Device*>(pool)->pooled_bytes = 0;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return Call([&] {
    *can = gpusim::AreJoined(Machine::Get().device(device).ordinal,
                             Machine::Get().device(peer).ordinal)
               ? 1
               : 0;
  });
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc* grants,
                                 size_t count) {
  return Call([&] {
    Device& owner = *reinterpret_cast<Device*>(pool);
    owner.CheckAlive();
    for (const cudaMemAccessDesc& grant : std::span(grants, count)) {
      Require(gpusim::AreJoined(owner.ordinal, grant.location.id), cudaErrorInvalidDevice,
              "the devices are not peers");
      owner.peers |= uint64_t{1} << grant.location.id;
    }
  });
}

// The address comes at once, and the memory when the stream gets there.
cudaError_t cudaMallocAsync(void** address, size_t size, cudaStream_t stream) {
  return Call([&] {
    Device& device = *CUstream_st::Of(stream).device;
    *address = nullptr;
    if (size == 0) return;
    const bool trimmed = device.trimmed.exchange(false);
    Require(trimmed || !device.Suffers("fragmented"), cudaErrorMemoryAllocation, "");
    Require(!device.Suffers("oom") && size <= gpusim::kDeviceBytes - device.used_bytes,
            cudaErrorMemoryAllocation, "");
    device.used_bytes += size;
    device.pooled_bytes = std::max<int64_t>(0, device.pooled_bytes - static_cast<int64_t>(size));
    Machine::Get().AddTraffic({.allocations = 1});
    const uint64_t reserved = Machine::Get().memory().Reserve(size);
    *address = reinterpret_cast<void*>(reserved);  // NOLINT(performance-no-int-to-ptr)
    gpusim::DeviceBlocks().Add(*address, {size, &device});
    stream->Enqueue([=, &device] { Machine::Get().memory().Map(reserved, size, device.ordinal); });
  });
}

// A free is dangerous when it comes early, so on an idle stream it runs at once.
cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  return Call([&] {
    const bool idle = CUstream_st::Of(stream).queue.IsIdle();
    const auto block = gpusim::DeviceBlocks().Remove(address);
    Require(block.device == stream->device, cudaErrorInvalidValue,
            "wrong device: the memory is freed on another's stream");
    const auto unmap = [=] {
      block.device->used_bytes -= block.size;
      block.device->pooled_bytes += static_cast<int64_t>(block.size);
      Machine::Get().memory().Unmap(reinterpret_cast<uintptr_t>(address));
    };
    idle ? block.device->Attempt(unmap) : stream->Enqueue(unmap);
  });
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned /*flags*/) {
  return Call([&] {
    Device& device = Machine::Get().Current();
    *address = std::malloc(size);
    Require(*address != nullptr, cudaErrorMemoryAllocation, "");
    std::memset(*address, static_cast<int>(gpusim::kPoison), size);
    gpusim::PinnedBlocks().Add(*address, {size, &device});
  });
}

cudaError_t cudaFreeHost(void* address) {
  return Call([&] {
    gpusim::PinnedBlocks().Remove(address);
    std::free(address);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return Call([&] {
    Require(kind != cudaMemcpyDefault && kind != cudaMemcpyHostToHost, cudaErrorInvalidValue,
            "a copy must name its device's end");
    const Device* const device = CUstream_st::Of(stream).device;
    const Device* source = kind == cudaMemcpyHostToDevice ? nullptr : device;
    if (kind == cudaMemcpyDeviceToDevice) source = &gpusim::SourceOf(from, size, *device);
    if (source != nullptr && source != device) {
      if (device->Suffers("lost_peer_copies")) return;
      Machine::Get().AddTraffic({.peer_bytes = static_cast<int64_t>(size)});
    }
    gpusim::EnqueueCopy(*stream, {to, kind == cudaMemcpyDeviceToHost ? nullptr : device},
                        {from, source}, size);
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
