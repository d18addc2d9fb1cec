#include "server/jobs/jobs.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/names.h"
#include "common/text.h"

namespace lossd::server {

Jobs::Jobs(const Pools& pools, const Options& options)
    : pools_(pools),
      lease_grace_(options.lease_grace),
      bookkeeping_(options.max_residents * Bookkeeping::kResidentBytes,
                   [this](int64_t bytes) { return Relieve(nullptr, bytes, nullptr); }),
      loaded_(Bookkeeping(kTooLarge)) {
  for (const Device* device : pools_.all().devices) {
    device->memory().SetRelief(
        [this, device](int64_t bytes, const void* job) { return Relieve(device, bytes, job); });
  }
}

Jobs::~Jobs() {
  for (const Device* device : pools_.all().devices) device->memory().SetRelief(nullptr);
}

Result<JobPtr> Jobs::Open(const std::string& name) {
  LOSSD_RETURN_IF_ERROR(CheckJobName(name));
  JobPtr ended;  // Its threads are joined after the lock is free.
  const std::lock_guard lock(mutex_);
  if (jobs_.size() < kMost || jobs_.contains(name)) return OpenLocked(name);
  ended = TakeIdlest();
  if (ended != nullptr || name == kDefaultJob) return OpenLocked(name);
  return Violation{
      .reason = reason::kLimitExceeded,
      .arguments = {"job"},
      .message = absl::StrCat("the server has ", kMost, " jobs, which is the most that it may."),
      .fix = "delete one that has finished: `lossctl top` lists them, for `lossctl drop JOB`."};
}

JobPtr Jobs::Reopen(const std::string& name) {
  const std::lock_guard lock(mutex_);
  return OpenLocked(name);
}

JobPtr Jobs::OpenLocked(const std::string& name) {
  Entry& entry = jobs_[name];
  entry.used = ++opens_;
  if (entry.job != nullptr) return entry.job;
  entry.started = opens_;
  entry.job = std::make_shared<Job>(name, bookkeeping_, loaded_, lease_grace_);
  if (closed_) entry.job->trainer().Close();
  return entry.job;
}

// Null if every job is in use.
JobPtr Jobs::TakeIdlest() {
  auto idlest = jobs_.end();
  for (auto next = jobs_.begin(); next != jobs_.end(); ++next) {
    const JobPtr& job = next->second.job;
    const bool is_idle = job.use_count() == 1 && job->IsIdle();
    if (is_idle && (idlest == jobs_.end() || next->second.used < idlest->second.used))
      idlest = next;
  }
  return idlest == jobs_.end() ? nullptr : std::move(jobs_.extract(idlest).mapped().job);
}

std::vector<JobPtr> Jobs::All() const {
  std::map<int64_t, JobPtr> by_age;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [name, entry] : jobs_) by_age[entry.started] = entry.job;
  }
  std::vector<JobPtr> all;
  all.reserve(by_age.size());
  for (auto& [started, job] : by_age) all.push_back(std::move(job));
  return all;
}

std::vector<JobUsage> Jobs::Usage() {
  std::vector<JobUsage> all = {UsageOf("", loaded_.Own())};
  for (const JobPtr& job : All()) all.push_back(job->Usage());
  std::erase_if(all, [](const JobUsage& usage) {
    return usage.devices.empty() && usage.clients.empty() && usage.problem.empty();
  });
  return all;
}

void Jobs::Close() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  for (const JobPtr& job : All()) job->trainer().Close();
}

// Trained weights go last, the longest lapsed first, and only if that is enough.
bool Jobs::Relieve(const Device* device, int64_t bytes, const void* asking) {
  std::multimap<Leases::Clock::time_point, std::pair<JobPtr, Job::Absentee>> lapsed;
  int64_t lapsed_bytes = 0;
  for (const JobPtr& job : All()) {
    if (device != nullptr && &job->store() != asking) bytes -= job->FreshGradientBytes(*device);
    for (const Job::Absentee& absentee : job->Absentees(device)) {
      if (absentee.state.phase == Leases::Phase::kLapsed) {
        lapsed_bytes += absentee.bytes;
        lapsed.emplace(absentee.state.expiry, std::pair(job, absentee));
      } else {
        bytes -= absentee.bytes;
      }
    }
  }
  if (bytes > lapsed_bytes) return false;
  for (auto next = lapsed.begin(); bytes > 0; ++next) {
    const auto& [job, absentee] = next->second;
    spdlog::warn(
        "job {}: {} needs its memory, so the unnamed weights of {}, which has gone, are freed",
        job->name(), device != nullptr ? device->name() : "the host", Quote(absentee.state.client));
    job->EndLease(absentee.lease);
    bytes -= absentee.bytes;
  }
  return true;
}

}  // namespace lossd::server
