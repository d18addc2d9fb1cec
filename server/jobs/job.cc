#include "server/jobs/job.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::server {
namespace {

JobUsage::OnDevice& RowOf(JobUsage& usage, const Device& device) {
  const auto found = std::ranges::find(usage.devices, device.name(), &JobUsage::OnDevice::device);
  return found != usage.devices.end() ? *found : usage.devices.emplace_back(device.name());
}

std::string DescribeClient(const Leases::Lease& lease) {
  return lease.client.empty() ? "another client" : "another client, " + lease.client + ",";
}

}  // namespace

JobUsage UsageOf(const std::string& name, const std::vector<StoredPtr>& residents) {
  JobUsage usage = {.name = name, .residents = std::ssize(residents)};
  for (const StoredPtr& stored : residents) {
    for (const BufferPtr& buffer : stored->values.buffers)
      RowOf(usage, *buffer->device).weight_bytes += buffer->size();
    for (const auto& [key, state] : stored->optimizer.tensors) {
      for (const BufferPtr& buffer : state.memory.buffers)
        RowOf(usage, *buffer->device).state_bytes += buffer->size();
    }
  }
  return usage;
}

Job::Job(std::string name, const Bookkeeping& bookkeeping, Store& loaded,
         Leases::Clock::duration lease_grace)
    : name_(std::move(name)),
      store_(bookkeeping, &loaded, &leases_),
      trainer_(store_, times_),
      leases_(lease_grace, {.on_lapse = std::bind_front(&Job::Lapse, this),
                            .on_end = std::bind_front(&Job::EndLease, this)}) {}

void Job::EndLease(const std::string& lease) {
  if (lease.empty()) return;
  trainer_.RemoveClient(lease);
  store_.DeleteIf([&](const StoredTensor& tensor) { return tensor.lease == lease; });
}

// A trained weight's group stays whole, so that its client can go on.
bool Job::Lapse(const std::string& lease) {
  trainer_.DropGradientsOf(lease);
  std::set<std::string> trained_groups;
  bool is_kept = false;
  for (const StoredPtr& stored : store_.Own()) {
    if (!stored->trained) continue;
    is_kept |= stored->lease == lease;
    if (!stored->info.group.empty()) trained_groups.insert(stored->info.group);
  }
  store_.DeleteIf([&](const StoredTensor& tensor) {
    if (tensor.lease != lease) return false;
    const bool stays = tensor.trained || trained_groups.contains(tensor.info.group);
    is_kept |= stays;
    return !stays;
  });
  return is_kept;
}

Status Job::Clear(const Authority& authority) {
  LOSSD_RETURN_IF_ERROR(CheckNobodyTrains(store_.Own(), authority, "deleting the job would free"));
  trainer_.NoteTaken(store_.Own());
  store_.DeleteIf([](const StoredTensor&) { return true; });
  times_.Clear();
  Suspend(std::nullopt);
  return Ok{};
}

bool Job::IsIdle() {
  return store_.IsEmpty() && trainer_.Clients().empty() && CheckNotSuspended().ok();
}

Status Job::CheckNobodyTrains(const std::vector<StoredPtr>& residents, const Authority& authority,
                              const std::string& deed) {
  if (authority.force) return Ok{};
  const std::map<std::string, Leases::Lease> leases = leases_.All();
  std::map<std::string, std::set<std::string>> clients = trainer_.Clients();
  std::map<std::string, std::vector<std::string>> trained;  // Names, by lease.
  for (const StoredPtr& stored : residents) {
    for (const std::string& id : clients[stored->info.group]) {
      const auto lease = leases.find(id);
      if (id != authority.lease && lease != leases.end() &&
          lease->second.phase == Leases::Phase::kLive)
        trained[id].push_back(stored->info.name);
    }
  }
  if (trained.empty()) return Ok{};
  Error error;
  for (const auto& [id, names] : trained) {
    error.violations.push_back(
        {.reason = reason::kInUse,
         .arguments = {"force"},
         .message = absl::StrCat(deed, " ", JoinQuoted(names), ", which ",
                                 DescribeClient(leases.at(id)), " is training."),
         .fix = "give each trainer a job of its own; or, to discard its training, pass force."});
  }
  return error;
}

void Job::Suspend(std::optional<Error> cause) {
  const std::lock_guard lock(mutex_);
  suspension_ = std::move(cause);
}

Status Job::CheckNotSuspended() const {
  const std::lock_guard lock(mutex_);
  return suspension_ ? Status(*suspension_) : Ok{};
}

JobUsage Job::Usage() {
  JobUsage usage = UsageOf(name_, store_.Own());
  for (const Group::Holding& holding : trainer_.Holdings())
    RowOf(usage, *holding.buffer->device).gradient_bytes += holding.buffer->size();
  for (const auto& [device, total] : times_.totals()) {
    RowOf(usage, *device).queue_seconds = total.queued.count();
    RowOf(usage, *device).compute_seconds = total.computing.count();
  }
  std::ranges::sort(usage.devices, {}, &JobUsage::OnDevice::device);
  for (const auto& [id, lease] : leases_.All()) {
    if (lease.holders > 0) usage.clients.push_back(lease.client);
  }
  if (const Status status = CheckNotSuspended(); !status.ok())
    usage.problem = status.error().violations[0].message;
  return usage;
}

std::vector<Job::Absentee> Job::Absentees(const Device* device) {
  std::map<std::string, Absentee> away;
  for (const auto& [id, lease] : leases_.All()) {
    if (lease.phase != Leases::Phase::kLive) away[id] = {id, lease};
  }
  if (away.empty()) return {};
  const auto count = [&](const std::string& lease, const BufferPtr& buffer) {
    const auto found = away.find(lease);
    if (found != away.end() && buffer->device == device) found->second.bytes += buffer->size();
  };
  for (const StoredPtr& stored : store_.Own()) {
    for (const BufferPtr& buffer : stored->Buffers()) count(stored->lease, buffer);
    if (device == nullptr && away.contains(stored->lease))
      away[stored->lease].bytes += Bookkeeping::kResidentBytes;
  }
  for (const Group::Holding& holding : trainer_.Holdings()) count(holding.lease, holding.buffer);
  std::vector<Absentee> absentees;
  for (auto& [id, absentee] : away) {
    if (absentee.bytes > 0) absentees.push_back(std::move(absentee));
  }
  return absentees;
}

// The age limit also ends a wait of two jobs for each other's gradients.
int64_t Job::FreshGradientBytes(const Device& device) {
  constexpr auto kFresh = std::chrono::seconds(30);
  const std::map<std::string, Leases::Lease> leases = leases_.All();
  int64_t bytes = 0;
  for (const Group::Holding& holding : trainer_.Holdings()) {
    const auto lease = leases.find(holding.lease);
    const bool is_away = lease != leases.end() && lease->second.phase != Leases::Phase::kLive;
    if (holding.buffer->device == &device && !is_away &&
        Group::Clock::now() - holding.since < kFresh)
      bytes += holding.buffer->size();
  }
  return bytes;
}

}  // namespace lossd::server
