#include "server/runtime/executor.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "common/macros.h"

namespace lossd::server {

Executor::Executor(Schedule schedule, std::vector<Site> sites, size_t words)
    : schedule_(std::move(schedule)),
      sites_(std::move(sites)),
      words_(words),
      progress_(sites_.size()),
      bursts_(sites_.size()) {
  EnterTurn();
}

const Stage& Executor::stage() const {
  return stages_.empty() ? std::get<Stage>(schedule_[step_]) : stages_[stage_];
}

bool Executor::HasWork(int site) const {
  const Stage& now = stage();
  return std::ranges::count(now.transfers, site, &Transfer::to_site) > 0 ||
         std::ranges::count(now.loops, site, &Loop::site) > 0 ||
         std::ranges::count(now.reads, site, &WordRead::site) > 0;
}

void Executor::EnterTurn() {
  const auto* const repeat = IsDone() ? nullptr : std::get_if<Repeat>(&schedule_[step_]);
  stages_ = repeat == nullptr ? std::vector<Stage>() : repeat->stages(turn_);
  stage_ = 0;
}

void Executor::NextStage() {
  std::ranges::fill(progress_, Progress());
  if (++stage_ < stages_.size()) return;
  if (stages_.empty() || ++turn_ == std::get<Repeat>(schedule_[step_]).turns) {
    ++step_;
    turn_ = 0;
  }
  EnterTurn();
}

BufferRange Executor::Locate(int site, const void* address, int64_t bytes) const {
  for (const BufferPtr& buffer : sites_[site].buffers) {
    const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) -
                                             reinterpret_cast<uintptr_t>(buffer->address()));
    if (offset >= 0 && offset <= buffer->size() - bytes) return {buffer, offset, bytes};
  }
  std::abort();  // An op's own fault, which no request can cause.
}

Status Executor::Fetch(int site, Device& device) const {
  for (const Transfer& transfer : stage().transfers) {
    if (transfer.to_site != site || transfer.bytes == 0) continue;
    const BufferRange to = Locate(site, transfer.to, transfer.bytes);
    LOSSD_RETURN_IF_ERROR(device.Copy(Locate(transfer.from_site, transfer.from, transfer.bytes),
                                      *to.buffer, to.offset));
  }
  for (const Write& write : stage().writes) {
    if (write.site != site) continue;
    const BufferRange to = Locate(site, write.to, std::ssize(write.bytes));
    LOSSD_RETURN_IF_ERROR(device.Upload(write.bytes, *to.buffer, to.offset));
  }
  return Ok{};
}

TaskState Executor::Launch(int site, const Device& device, const Cancellation& cancellation,
                           Stream& stream) {
  // A GPU's launches take no time, so they are counted. It stands idle at each pause.
  constexpr int kMostGpuTurns = 8;
  constexpr auto kMostCpuTime = std::chrono::milliseconds(2);
  Progress& at = progress_[site];
  Burst& burst = bursts_[site];
  const auto is_due = [&] {
    if (burst.turns++ == 0) burst.since = Clock::now();
    return device.UsesHostMemory() ? burst.turns > 1 && Clock::now() - burst.since > kMostCpuTime
                                   : burst.turns > kMostGpuTurns;
  };
  for (const std::vector<Loop>& loops = stage().loops; at.loop < loops.size();
       ++at.loop, at.turn = 0) {
    while (loops[at.loop].site == site && at.turn < loops[at.loop].turns) {
      if (!stages_.empty() && is_due()) return TaskState::kPaused;
      for (const Kernel& kernel : loops[at.loop].kernels(at.turn++))
        stream.LaunchCancellable(kernel, sites_[site].scratch, cancellation);
    }
  }
  for (const WordRead& read : stage().reads) {
    for (int64_t i = 0; read.site == site && i < read.count; ++i)
      stream.ReadWord(read.from + i, words_[read.slot + i].emplace());
  }
  if (IsLastStage()) {
    for (const BufferPtr& download : sites_[site].downloads) stream.Preload(*download);
  }
  return TaskState::kDone;
}

Result<TaskState> Executor::Advance(int site, Device& device, const Cancellation& cancellation,
                                    Stream& stream) {
  if (!std::exchange(progress_[site].has_fetched, true)) LOSSD_RETURN_IF_ERROR(Fetch(site, device));
  const TaskState state = Launch(site, device, cancellation, stream);
  if (state == TaskState::kDone && sites_.size() == 1 && stage().reads.empty() && !IsLastStage())
    return state;
  bursts_[site] = {};
  LOSSD_RETURN_IF_ERROR(stream.Finish());
  LOSSD_RETURN_IF_ERROR(cancellation.Check());
  return state;
}

}  // namespace lossd::server
