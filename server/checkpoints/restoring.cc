#include "server/checkpoints/restoring.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <future>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/checkpoints/relocation.h"
#include "server/store/memory_errors.h"

namespace lossd::server {
namespace {

Result<Access::Grant> TakeOver(Store& store, const std::set<std::string>& names,
                               const Cancellation& cancellation) {
  std::promise<Result<Access::Grant>> promise;
  auto future = promise.get_future();
  store.access().Acquire(Access::Mode::kChange, {names.begin(), names.end()}, cancellation,
                         [promise = std::move(promise)](Result<Access::Grant> grant) mutable {
                           promise.set_value(std::move(grant));
                         });
  return future.get();
}

// Finds memory for each tensor, and writes to none of it before Fill.
class Plan {
 public:
  Plan(const Snapshot& snapshot, const Pools& pools, const std::vector<StoredPtr>& replaced)
      : snapshot_(snapshot), relocation_(pools, snapshot.manifest.setting.pools) {
    for (const StoredPtr& stored : replaced) {
      for (const BufferPtr& buffer : stored->Buffers())
        spares_[{buffer->device, buffer->size()}].push_back(buffer);
    }
  }

  // Shards need room on every device, so they go first, and then the largest, which may become
  // shards.
  Status PlaceAll(std::vector<NewTensor>& tensors) {
    std::vector<Manifest::Entry> entries = snapshot_.manifest.residents;
    std::ranges::stable_sort(entries, std::greater(), [&](const Manifest::Entry& entry) {
      return std::pair(!entry.shards.empty(), snapshot_.residents.at(entry.key).bytes.size());
    });
    for (const Manifest::Entry& entry : entries) {
      LOSSD_ASSIGN_OR_RETURN(tensors.emplace_back(), Place(entry));
    }
    return Ok{};
  }

  Result<NewTensor> Place(const Manifest::Entry& entry) {
    const Tensor& values = snapshot_.residents.at(entry.key);
    NewTensor tensor = {.naming = {.name = entry.name, .replace = true, .origin = entry.origin},
                        .dtype = values.dtype,
                        .shape = values.shape,
                        .version = entry.version,
                        .revision = entry.revision,
                        .group = entry.group,
                        .optimizer = {.steps = entry.optimizer_steps}};
    const auto needs = [&](const Device* device) { return NewBytes(entry, device); };
    const Layout layout = entry.shards.empty()
                              ? relocation_.PlaceWhole(entry.devices, values, needs)
                              : relocation_.PlaceShards(entry.shards);
    LOSSD_ASSIGN_OR_RETURN(tensor.values, Find(layout, values, entry, MemoryPart::kWeights));
    for (const auto& [name, key] : entry.optimizer_state) {
      const Tensor& state = snapshot_.state.at(key);
      LOSSD_ASSIGN_OR_RETURN(TensorMemory memory, Find(layout, state, entry, MemoryPart::kState));
      tensor.optimizer.tensors[name] = {state.shape, std::move(memory)};
    }
    const std::vector<std::string> devices = NamesOf(layout.devices);
    if (entry.shards.empty() && entry.devices.size() == 1 && entry.devices != devices)
      moves_[{entry.devices[0], JoinWords(devices)}].push_back(entry.name);
    return tensor;
  }

  Status Fill() const {
    for (const auto& [bytes, memory] : fills_) LOSSD_RETURN_IF_ERROR(UploadMapped(bytes, memory));
    return Ok{};
  }

  void LogMoves(const std::string& job) const {
    for (const auto& [way, names] : moves_) {
      spdlog::warn("job {}: {} went from {} to {}, since that is gone, full or in another pool",
                   job, JoinQuoted(names), Clip(way.first), way.second);
    }
  }

 private:
  int64_t NewBytes(const Manifest::Entry& entry, const Device* device) {
    std::map<int64_t, int64_t> counts = {{std::ssize(snapshot_.residents.at(entry.key).bytes), 1}};
    for (const auto& [name, key] : entry.optimizer_state)
      ++counts[std::ssize(snapshot_.state.at(key).bytes)];
    int64_t bytes = 0;
    for (const auto& [size, count] : counts)
      bytes += size * std::max<int64_t>(0, count - std::ssize(spares_[{device, size}]));
    return bytes;
  }

  Result<BufferPtr> SpareOrNew(Device& device, int64_t bytes) {
    std::vector<BufferPtr>& spares = spares_[{&device, bytes}];
    if (spares.empty()) {
      LOSSD_ASSIGN_OR_RETURN(BufferPtr fresh, device.AllocateToStay(bytes));
      fresh->reservation.MarkResident();
      return fresh;
    }
    BufferPtr spare = std::move(spares.back());
    spares.pop_back();
    return spare;
  }

  Result<TensorMemory> Find(const Layout& layout, const Tensor& values,
                            const Manifest::Entry& entry, MemoryPart part) {
    Result<TensorMemory> memory = TensorMemory::Allocate(layout, values.dtype, values.shape,
                                                         std::bind_front(&Plan::SpareOrNew, this));
    if (memory.ok()) return fills_.emplace_back(values.bytes, *std::move(memory)).second;
    Error refusal =
        ForPart(std::move(memory).error(), part, DescribeResident(entry.name, entry.origin));
    if (refusal.reason() == reason::kOutOfMemory) refusal.violations[0].fix = kFreeMemoryFix;
    return refusal;
  }

  const Snapshot& snapshot_;
  Relocation relocation_;
  std::map<std::pair<const Device*, int64_t>, std::vector<BufferPtr>> spares_;  // By their size.
  std::vector<std::pair<ByteSpan, TensorMemory>> fills_;
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> moves_;
};

}  // namespace

Error Suspension(const Job& job, const Error& cause) {
  Violation violation = cause.violations[0];
  violation.arguments = {"job"};
  violation.message =
      absl::StrCat("the job ", Quote(job.name()), " is suspended: ", violation.message);
  violation.fix =
      "mend that, and restore the checkpoint; or restore an older one; or delete the job.";
  return {{violation}};
}

Status Restore(const Snapshot& snapshot, const Pools& pools, Job& job, const Authority& authority,
               const Cancellation& cancellation) {
  Store& store = job.store();
  std::set<std::string> names;
  for (const Manifest::Entry& entry : snapshot.manifest.residents) {
    LOSSD_RETURN_IF_ERROR(store.CheckNaming({.name = entry.name, .replace = true}));
    names.insert(entry.name);
  }
  LOSSD_ASSIGN_OR_RETURN(const Access::Grant grant, TakeOver(store, names, cancellation));
  std::vector<StoredPtr> replaced = store.Own();
  std::erase_if(replaced, [&](const StoredPtr& s) { return !names.contains(s->info.name); });
  LOSSD_RETURN_IF_ERROR(job.CheckNobodyTrains(replaced, authority, "the restore would replace"));

  // What is lost cannot be used or saved, and its other shards hold memory that the new cut needs.
  const auto is_lost = [&](const StoredTensor& tensor) {
    return names.contains(tensor.info.name) && tensor.values.layout().IsCut() &&
           !tensor.CheckWhole("").ok();
  };
  const bool frees_first =
      std::ranges::any_of(replaced, [&](const StoredPtr& s) { return is_lost(*s); });
  if (frees_first) {
    job.trainer().NoteTaken(replaced);
    std::erase_if(replaced, [&](const StoredPtr& s) { return is_lost(*s); });
    store.DeleteIf(is_lost);
  }

  const ActingFor acting(Claimant::New(&store));
  Plan plan(snapshot, pools, replaced);
  std::vector<NewTensor> tensors;
  Status restored = plan.PlaceAll(tensors);
  if (restored.ok()) restored = cancellation.Check();
  if (!restored.ok() && !frees_first) return restored;

  if (!frees_first) job.trainer().NoteTaken(replaced);
  if (restored.ok()) restored = plan.Fill();
  if (restored.ok()) restored = job.trainer().Restore(std::move(tensors), snapshot.manifest.groups);
  store.CountRestore();
  if (!restored.ok()) {
    job.Suspend(Suspension(job, restored.error()));
    store.DeleteIf([&](const StoredTensor& tensor) { return names.contains(tensor.info.name); });
    return restored;
  }
  plan.LogMoves(job.name());
  job.Suspend(std::nullopt);
  return Ok{};
}

}  // namespace lossd::server
