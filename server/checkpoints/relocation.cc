#include "server/checkpoints/relocation.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace lossd::server {
namespace {

template <class T>
bool Has(const std::vector<T>& items, const T& item) {
  return std::ranges::find(items, item) != items.end();
}

// What calls hold for a moment is no reason to move a weight.
int64_t RoomLeft(const Device& device, Relocation::Needs needs) {
  const MemoryBudget::Usage usage = device.memory().usage();
  return device.IsHealthy() ? usage.limit - usage.resident - needs(&device) : INT64_MIN;
}

// If all have failed, one of them will say so.
Layout ShardsOver(const std::vector<Device*>& devices) {
  const std::vector<Device*> healthy = Pool{.devices = devices}.HealthyDevices();
  return {healthy.empty() ? devices : healthy, /*is_sharded=*/true};
}

}  // namespace

PoolLayout LayoutOf(const Pools& pools) {
  PoolLayout layout;
  for (const Pool& pool : pools.pools()) {
    if (&pool != &pools.all()) layout[pool.name] = NamesOf(pool.devices);
  }
  return layout;
}

Relocation::Relocation(const Pools& pools, PoolLayout former)
    : pools_(pools), former_(former.empty() ? LayoutOf(pools) : std::move(former)) {}

// In all the pools that it was in; or, if they no longer meet, in the narrowest.
Relocation::Bounds Relocation::BoundsOf(const std::string& former) const {
  std::multimap<size_t, const Pool*> by_width;
  for (const Pool& pool : pools_.pools()) {
    const auto was = former_.find(pool.name);
    if (was == former_.end() || !Has(was->second, former)) continue;
    by_width.emplace(&pool == &pools_.default_pool() ? SIZE_MAX : was->second.size(), &pool);
  }
  if (by_width.empty()) {
    const Result<Device*> device = pools_.FindDevice(former, "");
    return {device.ok() && *device != nullptr ? std::vector{*device}
                                              : pools_.default_pool().devices};
  }
  Bounds bounds = {pools_.all().devices, by_width.begin()->first != SIZE_MAX};
  for (const auto& [width, pool] : by_width) {
    std::vector<Device*> common = bounds.devices;
    std::erase_if(common, [&](const Device* device) { return !pool->Holds(device); });
    if (!common.empty()) bounds.devices = std::move(common);
  }
  return bounds;
}

std::vector<Device*> Relocation::UndeclaredDevices() const {
  std::vector<Device*> devices = pools_.all().devices;
  for (const Pool& pool : std::span(pools_.pools()).subspan(1, pools_.pools().size() - 2))
    std::erase_if(devices, [&](const Device* device) { return pool.Holds(device); });
  return devices;
}

std::vector<Device*> Relocation::DevicesFor(const std::vector<std::string>& former, Needs needs) {
  const auto room = [&](const Device* device) { return RoomLeft(*device, needs); };
  const std::string first = former.empty() ? "" : former[0];
  const Bounds bounds = BoundsOf(first);
  std::vector<Device*> same = former.size() > 1 ? pools_.all().devices : bounds.devices;
  std::erase_if(same, [&](const Device* d) { return !Has(former, d->name()) || room(d) < 0; });
  if (!same.empty()) return same;

  Device*& stand_in = stand_ins_[first];
  if (stand_in != nullptr && room(stand_in) >= 0) return {stand_in};
  stand_in = *std::ranges::max_element(bounds.devices, {}, room);
  if (room(stand_in) >= 0 || bounds.are_declared) return {stand_in};
  for (Device* device : UndeclaredDevices()) {
    if (room(device) >= 0 && room(device) > room(stand_in)) stand_in = device;
  }
  return {stand_in};
}

Layout Relocation::PlaceWhole(const std::vector<std::string>& former, const Tensor& values,
                              Needs needs) {
  const std::vector<Device*> devices = DevicesFor(former, needs);
  const Layout shards = ShardsOver(BoundsOf(former.empty() ? "" : former[0]).devices);
  const bool could_be_used = IsFloat(values.dtype) && values.shape.size() <= 2 &&
                             RowsOf(values.shape).count > kernels::kBlock;
  const bool needs_shards = could_be_used && shards.IsCut() && RoomLeft(*devices[0], needs) < 0;
  return needs_shards ? shards : Layout{devices};
}

Layout Relocation::PlaceShards(const std::vector<std::string>& former) const {
  const Pool* best = &pools_.all();  // The one pool that a manifest leaves out.
  std::tuple<bool, size_t, bool> best_rank = {true, SIZE_MAX, true};
  for (const auto& [name, was] : former_) {
    if (!std::ranges::all_of(former, [&](const std::string& device) { return Has(was, device); }))
      continue;
    const auto now = std::ranges::find(pools_.pools(), name, &Pool::name);
    const bool is_gone = now == pools_.pools().end();
    // Of equals, one that --pools declares says more than the default.
    const std::tuple rank(is_gone, was.size(), name == pools_.default_pool().name);
    if (rank >= best_rank) continue;
    best_rank = rank;
    best = is_gone ? &pools_.default_pool() : &*now;
  }
  return ShardsOver(best->devices);
}

Status UploadMapped(ByteSpan bytes, const TensorMemory& to) {
  int64_t offset = 0;
  return ReadMapped(bytes, [&](ByteSpan piece) {
    return to.Upload(piece, std::exchange(offset, offset + std::ssize(piece)));
  });
}

}  // namespace lossd::server
