#include "server/store/store.h"

#include <algorithm>
#include <random>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/devices/pools.h"
#include "server/store/memory_errors.h"

namespace lossd::server {
namespace {

constexpr size_t kMaxNameBytes = 255;
constexpr size_t kMaxOriginBytes = 200;
constexpr char kLeasedPrefix[] = "~";
constexpr char kDigestPrefix[] = "sha256-";

std::string NewBootId() {
  std::random_device random;
  return absl::StrFormat("%08x%08x-", random(), random());
}

Violation BadName(const std::string& field, const std::string& name, const std::string& problem) {
  return {.reason = name.size() > kMaxNameBytes ? reason::kLimitExceeded : reason::kInvalidValue,
          .arguments = {field},
          .message = absl::StrCat("the ", field, " ", Quote(name), " ", problem, "."),
          .actual = Clip(name),
          .fix = "use 1 to 255 bytes, without control characters or a '~' at the start."};
}

Status CheckText(const std::string& field, const std::string& name) {
  if (name.empty()) return BadName(field, name, "is empty");
  if (name.size() > kMaxNameBytes) return BadName(field, name, "is too long");
  if (std::any_of(name.begin(), name.end(), absl::ascii_iscntrl)) {
    return BadName(field, name, "has a control character");
  }
  if (name.starts_with(kLeasedPrefix)) return BadName(field, name, "is kept for unnamed tensors");
  return Ok{};
}

Violation Exists(const std::string& name, const std::string& how, const std::string& fix) {
  return {.reason = reason::kTensorExists,
          .arguments = {"name"},
          .message = absl::StrCat("the name ", Quote(name), " is ", how, "."),
          .actual = Clip(name),
          .fix = fix};
}

Violation StateLost(const ResidentRef& ref, const std::string& field, const std::string& why) {
  return {.reason = reason::kStateLost,
          .arguments = {field},
          .message = absl::StrCat("the resident ", Quote(ref.name), " is gone: ", why, "."),
          .expected = "incarnation " + Clip(ref.incarnation),
          .fix = "put it again, or get it by name to use what the server has now."};
}

void Settle(StoredTensor& tensor) {
  Resident& info = tensor.info;
  const Layout layout = tensor.values.layout();
  info.devices = NamesOf(layout.devices);
  info.shards.clear();
  for (const RowRange& rows : layout.Ranges(RowsOf(info.shape).count)) {
    if (layout.is_sharded)
      info.shards.push_back({info.devices[info.shards.size()], rows.first, rows.end()});
  }
  info.state_bytes = 0;
  for (const auto& [name, state] : tensor.optimizer.tensors)
    info.state_bytes += state.memory.size();
  for (const BufferPtr& buffer : tensor.Buffers()) buffer->reservation.MarkResident();
}

// What has left the store comes free as soon as the requests that hold it have ended.
void Unsettle(const std::vector<StoredPtr>& gone, const std::vector<StoredPtr>& come = {}) {
  if (gone.empty()) return;
  std::set<BufferPtr> staying;
  for (const StoredPtr& stored : come) {
    for (const BufferPtr& buffer : stored->Buffers()) staying.insert(buffer);
  }
  for (const StoredPtr& stored : gone) {
    for (const BufferPtr& buffer : stored->Buffers()) {
      if (!staying.contains(buffer)) buffer->reservation.MarkResident(false);
    }
  }
}

}  // namespace

Result<Reservation> Bookkeeping::Reserve(int64_t bytes) const {
  Result<Reservation> reservation = budget_->Reserve(bytes);
  if (reservation.ok()) return reservation;
  return Violation{
      .reason = reason::kOutOfMemory,
      .message = absl::StrCat("the server has room to keep track of ",
                              budget_->usage().limit / kResidentBytes,
                              " residents, and this would be more."),
      .fix = "delete residents, join small ones into one, or raise the server's --max_residents."};
}

Error Bookkeeping::Relieve(Error refusal, int64_t bytes) const {
  const MemoryBudget::Usage usage = budget_->usage();
  if (relief_ && relief_(bytes - (usage.limit - usage.used)))
    refusal.violations[0].reason = reason::kOverloaded;
  return refusal;
}

Status CheckLeaseId(const std::string& lease) { return CheckText("lease", lease); }

Status CheckWritable(const Resident& resident, const std::string& deed) {
  if (!resident.read_only) return Ok{};
  return Violation{
      .reason = reason::kInvalidValue,
      .arguments = {"name"},
      .message = absl::StrCat("the resident ", Quote(resident.name),
                              " comes from the server's --load, and cannot be ", deed, "."),
      .fix = "put a copy under another name, or take it out of --load."};
}

Status StoredTensor::CheckWhole(const std::string& field) const {
  for (size_t i = 0; info.shards.size() > 1 && i < info.shards.size(); ++i) {
    const Status health = values.buffers[i]->device->Health();
    const ResidentShard& shard = info.shards[i];
    if (health.ok() || shard.start == shard.stop) continue;
    Violation failure = health.error().violations[0];
    failure.arguments = {field};
    absl::StrAppend(&failure.message, " Rows ", shard.start, " to ", shard.stop - 1, " of ",
                    DescribeResident(info.name, info.origin), " were there, and are lost.");
    failure.fix =
        "restore a checkpoint, which shards it over the devices that are left; or delete it.";
    return failure;
  }
  if (!lost) return Ok{};
  Violation half = StateLost(info.ref(), field, "a device failed in the middle of its step");
  half.fix = "restore a checkpoint, or replace the tensor.";
  return half;
}

std::vector<BufferPtr> StoredTensor::Buffers() const {
  std::vector<BufferPtr> buffers = values.buffers;
  for (const auto& [name, state] : optimizer.tensors)
    buffers.insert(buffers.end(), state.memory.buffers.begin(), state.memory.buffers.end());
  return buffers;
}

void StoredTensor::CountVersion() {
  info.revision = absl::StrCat(info.incarnation, "/", ++info.version);
}

Store::Store(Bookkeeping bookkeeping, Store* loaded, Leases* leases)
    : boot_id_(NewBootId()),
      bookkeeping_(std::move(bookkeeping)),
      loaded_(loaded),
      leases_(leases) {}

bool Store::IsLoaded(const std::string& name) const {
  if (loaded_ == nullptr) return false;
  const std::lock_guard lock(loaded_->mutex_);
  return loaded_->tensors_.contains(name);
}

Status Store::CheckNaming(const Naming& naming) const {
  const std::lock_guard lock(mutex_);
  return CheckNamingLocked(naming);
}

Status Store::CheckNamingLocked(const Naming& naming) const {
  if (naming.name.empty() && !naming.lease.empty()) return CheckLeaseId(naming.lease);
  LOSSD_RETURN_IF_ERROR(CheckText("name", naming.name));
  if (IsLoaded(naming.name)) return loaded_->CheckNaming(naming);
  const auto found = tensors_.find(naming.name);
  if (found == tensors_.end()) return Ok{};
  const Resident& holder = found->second->info;
  if (naming.replace) return CheckWritable(holder, "replaced");
  return Exists(naming.name, "taken by a " + FormatType(holder.dtype, holder.shape),
                "choose another name, delete that tensor, or ask to replace it.");
}

// In each method that changes the map, what it drops is declared before the lock, so that large
// memory is freed after the lock is.

Result<std::vector<StoredPtr>> Store::Insert(std::vector<NewTensor> tensors) {
  return Add(std::move(tensors), /*is_limited=*/true);
}

Result<std::vector<StoredPtr>> Store::Restore(std::vector<NewTensor> tensors) {
  return Add(std::move(tensors), /*is_limited=*/false);
}

Result<std::vector<StoredPtr>> Store::Add(std::vector<NewTensor> tensors, bool is_limited) {
  std::vector<StoredPtr> replaced;
  std::unique_lock lock(mutex_);
  std::set<std::string> names;
  int64_t record_bytes = 0;
  for (const NewTensor& tensor : tensors) {
    const std::string& name = tensor.naming.name;
    if (!tensors_.contains(name)) record_bytes += Bookkeeping::kResidentBytes;
    LOSSD_RETURN_IF_ERROR(CheckNamingLocked(tensor.naming));
    if (!name.empty() && !names.insert(name).second) {
      return Exists(name, "used twice in one request", "give each kept output its own name.");
    }
  }
  Result<Reservation> records = is_limited && record_bytes > 0
                                    ? bookkeeping_.Reserve(record_bytes)
                                    : bookkeeping_.Overdraw(record_bytes);
  if (!records.ok()) {
    lock.unlock();
    return bookkeeping_.Relieve(std::move(records).error(), record_bytes);
  }
  std::vector<StoredPtr> inserted;
  for (NewTensor& tensor : tensors) {
    const std::shared_ptr<StoredTensor> stored = MakeStored(std::move(tensor));
    if (stored->info.leased) leases_->Touch(stored->lease);
    if (stored->BelongsInCheckpoints()) ++changes_;
    StoredPtr old = std::exchange(tensors_[stored->info.name], inserted.emplace_back(stored));
    stored->record =
        old ? old->record
            : std::make_shared<Reservation>(records->Split(Bookkeeping::kResidentBytes));
    if (old) replaced.push_back(std::move(old));
  }
  Unsettle(replaced, inserted);
  lock.unlock();
  Announce(replaced);
  return inserted;
}

std::shared_ptr<StoredTensor> Store::MakeStored(NewTensor tensor) {
  const bool leased = tensor.naming.name.empty();
  const std::string incarnation = tensor.digest.empty() ? NewId() : kDigestPrefix + tensor.digest;
  auto stored = std::make_shared<StoredTensor>();
  stored->info = {.name = leased ? kLeasedPrefix + incarnation : tensor.naming.name,
                  .incarnation = incarnation,
                  .version = tensor.version,
                  .dtype = tensor.dtype,
                  .shape = std::move(tensor.shape),
                  .origin = Clip(tensor.naming.origin, kMaxOriginBytes),
                  .leased = leased,
                  .group = tensor.group,
                  .revision = tensor.revision.empty() ? incarnation : tensor.revision,
                  .read_only = !tensor.digest.empty()};
  if (leased) stored->lease = tensor.naming.lease;
  stored->values = std::move(tensor.values);
  stored->optimizer = std::move(tensor.optimizer);
  Settle(*stored);
  return stored;
}

Result<StoredPtr> Store::Find(const ResidentRef& ref, const std::string& field) const {
  if (IsLoaded(ref.name)) return loaded_->Find(ref, field);
  const std::lock_guard lock(mutex_);
  LOSSD_ASSIGN_OR_RETURN(StoredPtr found, FindLocked(ref, field));
  LOSSD_RETURN_IF_ERROR(found->CheckWhole(field));
  return found;
}

Result<StoredPtr> Store::FindLocked(const ResidentRef& ref, const std::string& field) const {
  const auto found = tensors_.find(ref.name);
  const bool is_foreign = !ref.incarnation.empty() && !HasGiven(ref.incarnation);
  if (is_foreign &&
      (found == tensors_.end() || found->second->info.incarnation != ref.incarnation)) {
    return StateLost(ref, field, "the server restarted, or this is another server or job");
  }
  if (found == tensors_.end()) return NotFound(ref, field);
  const Resident& info = found->second->info;
  if (!ref.incarnation.empty() && ref.incarnation != info.incarnation) {
    return StateLost(ref, field, "another tensor has taken its name");
  }
  if (ref.version != 0 && ref.version != info.version) {
    return Violation{.reason = reason::kStaleVersion,
                     .arguments = {field},
                     .message = absl::StrCat("the resident ", Quote(ref.name), " is at version ",
                                             info.version, ", not ", ref.version, "."),
                     .expected = absl::StrCat(ref.version),
                     .actual = absl::StrCat(info.version),
                     .fix = "run the forward pass again: a step or a write has changed it since."};
  }
  return found->second;
}

// Only names that sort nearby are tried, so that a miss stays cheap in a large store.
void Store::AddNamesNear(const std::string& name, std::vector<std::string>& names) const {
  constexpr int kNeighbours = 50;
  auto next = tensors_.lower_bound(name);
  for (int i = 0; i < kNeighbours && next != tensors_.begin(); ++i) --next;
  for (int i = 0; i < 2 * kNeighbours && next != tensors_.end(); ++i, ++next) {
    if (!next->second->info.leased) names.push_back(next->first);
  }
}

Violation Store::NotFound(const ResidentRef& ref, const std::string& field) const {
  std::vector<std::string> names;
  AddNamesNear(ref.name, names);
  if (loaded_ != nullptr) {
    const std::lock_guard lock(loaded_->mutex_);
    loaded_->AddNamesNear(ref.name, names);
  }
  std::string fix = "put or create it first, in this job.";
  if (!ref.incarnation.empty()) {
    fix = "put it again: it was deleted, or its lease ended.";
  } else if (Nearest(ref.name, names)) {
    fix = SuggestName(ref.name, names);
  }
  return {.reason = reason::kTensorNotFound,
          .arguments = {field},
          .message = absl::StrCat("there is no resident ", Quote(ref.name),
                                  field == "name" ? "" : " for " + Quote(field), "."),
          .actual = Clip(ref.name),
          .fix = fix};
}

Result<StoredPtr> Store::Change(const ResidentRef& ref,
                                absl::FunctionRef<Status(StoredTensor&)> change) {
  if (IsLoaded(ref.name)) return loaded_->Change(ref, change);
  StoredPtr before;
  const std::lock_guard lock(mutex_);
  LOSSD_ASSIGN_OR_RETURN(before, FindLocked(ref, "name"));
  auto after = std::make_shared<StoredTensor>(*before);
  LOSSD_RETURN_IF_ERROR(change(*after));
  Settle(*after);
  Unsettle({before}, {after});
  if (after->BelongsInCheckpoints()) ++changes_;
  return tensors_[ref.name] = std::move(after);
}

Status Store::Delete(const ResidentRef& ref) {
  if (IsLoaded(ref.name)) return loaded_->Delete(ref);
  StoredPtr deleted;
  std::unique_lock lock(mutex_);
  LOSSD_ASSIGN_OR_RETURN(deleted, FindLocked(ref, "name"));
  LOSSD_RETURN_IF_ERROR(CheckWritable(deleted->info, "deleted"));
  tensors_.erase(ref.name);
  if (!deleted->info.leased) ++changes_;
  Unsettle({deleted});
  lock.unlock();
  Announce({deleted});
  return Ok{};
}

int64_t Store::changes() const {
  const std::lock_guard lock(mutex_);
  return changes_;
}

void Store::CountChange(const std::string& name) {
  const std::lock_guard lock(mutex_);
  if (!name.starts_with(kLeasedPrefix)) ++changes_;
}

std::string Store::NewId() { return absl::StrCat(boot_id_, ++ids_); }

void Store::OnRemoval(std::function<void(const Resident&)> listener) {
  const std::lock_guard lock(listener_mutex_);
  listener_ = std::move(listener);
}

void Store::Announce(const std::vector<StoredPtr>& removed) {
  if (removed.empty()) return;
  const std::lock_guard lock(listener_mutex_);
  if (!listener_) return;
  for (const StoredPtr& stored : removed) listener_(stored->info);
}

std::vector<StoredPtr> Store::List(const std::string& prefix, const std::string& after,
                                   size_t limit) const {
  std::vector<StoredPtr> page;
  if (loaded_ != nullptr) page = loaded_->List(prefix, after, limit);
  const std::lock_guard lock(mutex_);
  auto next = after < prefix ? tensors_.lower_bound(prefix) : tensors_.upper_bound(after);
  for (size_t own = 0; next != tensors_.end() && next->first.starts_with(prefix) && own < limit;
       ++next, ++own) {
    page.push_back(next->second);
  }
  std::ranges::sort(page, {}, [](const StoredPtr& s) { return std::string_view(s->info.name); });
  page.resize(std::min(limit, page.size()));
  return page;
}

std::vector<StoredPtr> Store::Own() const {
  const std::lock_guard lock(mutex_);
  std::vector<StoredPtr> own;
  own.reserve(tensors_.size());
  for (const auto& [name, stored] : tensors_) own.push_back(stored);
  return own;
}

bool Store::IsEmpty() const {
  const std::lock_guard lock(mutex_);
  return tensors_.empty();
}

void Store::DeleteIf(absl::FunctionRef<bool(const StoredTensor&)> chosen) {
  std::vector<StoredPtr> deleted;
  std::unique_lock lock(mutex_);
  for (auto next = tensors_.begin(); next != tensors_.end();) {
    if (chosen(*next->second)) {
      if (!next->second->info.leased) ++changes_;
      deleted.push_back(std::move(next->second));
      next = tensors_.erase(next);
    } else {
      ++next;
    }
  }
  Unsettle(deleted);
  lock.unlock();
  Announce(deleted);
}

}  // namespace lossd::server
