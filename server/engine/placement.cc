#include "server/engine/placement.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/engine/sharding.h"

namespace lossd::server {
namespace {

using Arguments = std::vector<const CheckedArgument*>;

// In the op's own order, so that the order in which a client lists them decides nothing.
Arguments PlacedArguments(const CheckedCall& call) {
  Arguments placed;
  for (const Operand& operand : call.bound.operands) {
    const CheckedArgument* argument = FindNamed(call.arguments, operand.name);
    if (!argument->devices.empty()) placed.push_back(argument);
  }
  return placed;
}

int64_t CountOn(const Arguments& arguments, const Device* device) {
  return std::count_if(arguments.begin(), arguments.end(),
                       [&](const CheckedArgument* argument) { return argument->IsOn(device); });
}

bool HoldsShardsOf(const Pool& pool, const CheckedArgument& argument) {
  return std::ranges::all_of(argument.resident->values.buffers,
                             [&](const BufferPtr& shard) { return pool.Holds(shard->device); });
}

bool HoldsDevicesOf(const Pool& pool, const CheckedCall& call, const Device* default_device) {
  const CheckedArgument* const cut = FindCut(call);
  if (cut != nullptr && !HoldsShardsOf(pool, *cut)) return false;
  if (call.named_device != nullptr) return pool.Holds(call.named_device);
  const Arguments placed = PlacedArguments(call);
  if (placed.empty()) return default_device == nullptr || pool.Holds(default_device);
  return std::all_of(placed.begin(), placed.end(), [&](const CheckedArgument* argument) {
    return std::any_of(pool.devices.begin(), pool.devices.end(),
                       [&](const Device* device) { return argument->IsOn(device); });
  });
}

const Pool& FirstPoolThatHolds(const Pools& pools, const std::vector<CheckedCall>& calls,
                               const Device* default_device) {
  for (const Pool& pool : pools.pools()) {
    const auto held = [&](const CheckedCall& call) {
      return HoldsDevicesOf(pool, call, default_device);
    };
    if (std::all_of(calls.begin(), calls.end(), held)) return pool;
  }
  return pools.all();
}

// The first of the pool's devices with the greatest score.
template <class Score>
Device* Best(const Pool& pool, Score score) {
  return *std::max_element(pool.devices.begin(), pool.devices.end(),
                           [&](const Device* a, const Device* b) { return score(a) < score(b); });
}

bool HasSharedTensorsOf(const Device* gpu, const CheckedCall& call) {
  return std::ranges::any_of(call.arguments, [&](const CheckedArgument& argument) {
    return argument.tensor && argument.tensor->gpu == gpu;
  });
}

// With no placed arguments, only the last four terms differ. With replicas, several devices may
// hold every argument, and the same four choose among those.
Device* BestDeviceFor(const CheckedCall& call, const Arguments& placed, const Pool& pool,
                      const Device* default_device) {
  return Best(pool, [&](const Device* device) {
    int64_t bytes = 0;
    std::vector<bool> holds;  // Compares by the earliest argument first.
    for (const CheckedArgument* argument : placed) {
      holds.push_back(argument->IsOn(device));
      if (holds.back()) bytes += argument->bytes();
    }
    return std::tuple(bytes, holds, device == default_device, device->IsHealthy(),
                      HasSharedTensorsOf(device, call), -device->active_calls());
  });
}

std::string Describe(const Pool& pool) {
  return absl::StrCat("pool ", Quote(pool.name), " (", JoinWords(NamesOf(pool.devices)), ")");
}

Violation OutsidePool(const Device& device, const Pool& pool) {
  return {.reason = reason::kDeviceMismatch,
          .arguments = {"device"},
          .message = absl::StrCat("'device' is ", device.name(), ", outside ", Describe(pool), "."),
          .expected = JoinWords(NamesOf(pool.devices), "or"),
          .actual = device.name(),
          .fix = "name a device of that pool, or a pool that holds " + device.name() + "."};
}

Violation ShardsOutsidePool(const CheckedArgument& argument, const Pool& pool) {
  const std::string layout = argument.resident->values.layout().Describe();
  return {.reason = reason::kDeviceMismatch,
          .arguments = {argument.name},
          .message = absl::StrCat(Quote(argument.name), " is ", layout,
                                  ", but the request is pinned to ", Describe(pool), "."),
          .expected = JoinWords(NamesOf(pool.devices)),
          .actual = layout,
          .fix = "shard " + Quote(argument.name) +
                 " over that pool, or name a pool that holds all its devices."};
}

// A default is only a preference, so a failed one is skipped.
Device* IfHealthy(Device* device) {
  return device != nullptr && device->IsHealthy() ? device : nullptr;
}

// "'a' and 'b' are on cpu:0".
std::string AreOn(const std::vector<std::string>& names, const std::string& where) {
  return absl::StrCat(JoinQuoted(names), names.size() == 1 ? " is on " : " are on ", where);
}

Violation Mismatch(const CheckedCall& call, const Arguments& placed, const Pool& pool,
                   const Device& right) {
  std::vector<std::string> agreeing;
  std::vector<std::string> misplaced;
  std::vector<std::string> places;
  std::vector<std::vector<std::string>> names_by_place;
  for (const CheckedArgument* argument : placed) {
    (argument->IsOn(&right) ? agreeing : misplaced).push_back(argument->name);
    if (argument->IsOn(&right)) continue;
    const std::string place = JoinWords(NamesOf(argument->devices));
    const size_t group = std::find(places.begin(), places.end(), place) - places.begin();
    if (group == places.size()) {
      places.push_back(place);
      names_by_place.emplace_back();
    }
    names_by_place[group].push_back(argument->name);
  }
  std::vector<std::string> clauses;
  clauses.reserve(places.size());
  for (size_t i = 0; i < places.size(); ++i) clauses.push_back(AreOn(names_by_place[i], places[i]));

  std::string conflict = "the request is pinned to " + Describe(pool);
  if (!agreeing.empty()) conflict = AreOn(agreeing, right.name());
  if (const CheckedArgument* const cut = FindCut(call); cut != nullptr && cut->IsOn(&right))
    conflict = absl::StrCat(Quote(cut->name), " is ", cut->resident->values.layout().Describe());
  if (call.named_device != nullptr) conflict = "the call names " + right.name();
  const CheckedArgument* const firmest =
      *std::ranges::max_element(placed, {}, [&](const CheckedArgument* argument) {
        return std::pair(!argument->IsOn(&right), argument->StaysPut());
      });
  return {.reason = reason::kDeviceMismatch,
          .arguments = misplaced,
          .message = absl::StrCat(JoinWords(clauses), ", but ", conflict, "."),
          .expected = right.name(),
          .actual = JoinWords(places),
          .fix = absl::StrCat("move ", JoinQuoted(misplaced), " to ", right.name(),
                              MismatchAlternative(*firmest))};
}

Result<Device*> PlaceCall(const CheckedCall& call, const Pool& pool, const Device* default_device) {
  const CheckedArgument* const cut = FindCut(call);
  if (cut != nullptr && !HoldsShardsOf(pool, *cut)) return ShardsOutsidePool(*cut, pool);
  const Arguments placed = PlacedArguments(call);
  Device* device = call.named_device;
  Arguments fixed = placed;  // Those that may not be copied.
  if (call.on_mismatch == OnMismatch::kCopy)
    std::erase_if(fixed, [](const CheckedArgument* argument) { return !argument->StaysPut(); });
  if (device == nullptr)
    device = BestDeviceFor(call, fixed.empty() ? placed : fixed, pool, default_device);
  if (!pool.Holds(device)) return OutsidePool(*device, pool);
  if (CountOn(fixed, device) < std::ssize(fixed)) return Mismatch(call, fixed, pool, *device);
  LOSSD_RETURN_IF_ERROR(device->Health());
  return device;
}

PlacedCall Settle(CheckedCall checked, const Pool& pool, Device* home) {
  PlacedCall call = {std::move(checked), &pool, {home}};
  if (const CheckedArgument* const cut = FindCut(call)) {
    call.sites = cut->resident->values.layout().devices;
    call.bound.home = static_cast<int>(std::ranges::find(call.sites, home) - call.sites.begin());
    if (call.bound.home != 0) call.plan = CallPlan::Of(call.bound, nullptr);
  }
  for (Device* site : call.sites) call.loads.push_back(site->CountCall());
  return call;
}

// Where a new tensor's shards would go.
Result<const Pool*> PoolForShards(const Pools& pools, const Placement& placement) {
  LOSSD_ASSIGN_OR_RETURN(const Pool* const named, pools.FindPool(placement.pool));
  LOSSD_ASSIGN_OR_RETURN(const Device* const preferred,
                         pools.FindDevice(placement.default_device, "default_device"));
  if (named != nullptr) return named;
  const auto holds = [&](const Pool& pool) {
    return preferred == nullptr || pool.Holds(preferred);
  };
  return &*std::ranges::find_if(pools.pools(), holds);
}

}  // namespace

Result<std::vector<PlacedCall>> PlaceCalls(const Pools& pools, const Pool* named_pool,
                                           Device* default_device, std::vector<CheckedCall> calls) {
  default_device = IfHealthy(default_device);
  const Pool& pool =
      named_pool != nullptr ? *named_pool : FirstPoolThatHolds(pools, calls, default_device);
  Error error;
  std::vector<PlacedCall> placed;
  placed.reserve(calls.size());
  for (CheckedCall& call : calls) {
    const Result<Device*> device = PlaceCall(call, pool, default_device);
    if (device.ok()) {
      placed.push_back(Settle(std::move(call), pool, *device));  // The next call sees its load.
    } else {
      call.Report(device.error().violations, error);
    }
  }
  if (!error.violations.empty()) return error;
  return placed;
}

Result<Device*> PlaceTensor(const Pools& pools, const Placement& placement) {
  LOSSD_ASSIGN_OR_RETURN(Device * device, pools.FindDevice(placement.device, "device"));
  LOSSD_ASSIGN_OR_RETURN(Device* const default_device,
                         pools.FindDevice(placement.default_device, "default_device"));
  LOSSD_ASSIGN_OR_RETURN(const Pool* const pool, pools.FindPool(placement.pool));
  const auto allowed = [&](const Device* wanted) { return pool == nullptr || pool->Holds(wanted); };
  if (device != nullptr && !allowed(device)) return OutsidePool(*device, *pool);
  if (device == nullptr && allowed(default_device)) device = IfHealthy(default_device);
  if (device == nullptr) {
    device = Best(pool != nullptr ? *pool : pools.default_pool(), [](const Device* candidate) {
      const MemoryBudget::Usage usage = candidate->memory().usage();
      return std::pair(candidate->IsHealthy(), usage.limit - usage.used);
    });
  }
  LOSSD_RETURN_IF_ERROR(device->Health());
  return device;
}

Result<Layout> LayOutTensor(const Pools& pools, const Placement& placement, DType dtype,
                            const Shape& shape) {
  if (placement.sharded && !placement.device.empty()) {
    Violation both = BadOption("sharded", "True", "False when 'device' is given",
                               "leave one out; 'pool' chooses the devices of shards.");
    both.arguments.emplace_back("device");
    return both;
  }
  if (placement.device.empty()) {
    LOSSD_ASSIGN_OR_RETURN(const Pool* const pool, PoolForShards(pools, placement));
    const Layout shards = {pool->HealthyDevices(), /*is_sharded=*/true};
    if (placement.sharded && shards.devices.empty()) return pool->devices.front()->Health().error();
    const Rows rows = RowsOf(shape);
    if (placement.sharded ||
        NeedsShards(shards.devices, rows.count, ByteCount(dtype, {{rows.width}})))
      return shards;
  }
  LOSSD_ASSIGN_OR_RETURN(Device* const device, PlaceTensor(pools, placement));
  return Layout{{device}};
}

}  // namespace lossd::server
