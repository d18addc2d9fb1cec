#include "server/checkpoints/relocation.h"

#include <algorithm>
#include <utility>

namespace lossd::server {
namespace {

template <class T>
bool Has(const std::vector<T>& items, const T& item) {
  return std::ranges::find(items, item) != items.end();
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
  // What calls hold for a moment is no reason to move a weight.
  const auto room = [&](const Device* device) {
    const MemoryBudget::Usage usage = device->memory().usage();
    return device->IsHealthy() ? usage.limit - usage.resident - needs(device) : INT64_MIN;
  };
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

Status UploadMapped(ByteSpan bytes, const Buffer& to) {
  int64_t offset = 0;
  return ReadMapped(bytes, [&](ByteSpan piece) {
    return to.device->Upload(piece, to, std::exchange(offset, offset + std::ssize(piece)));
  });
}

}  // namespace lossd::server
