#include "tests/gpusim/executor.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/warp.h"

namespace gpusim {
namespace {

uint64_t Volume(dim3 size) { return uint64_t{size.x} * size.y * size.z; }

dim3 Position(uint64_t index, dim3 size) {
  return dim3(index % size.x, index / size.x % size.y, index / size.x / size.y);
}

// Runs one warp. Threads that branch apart form groups. The group that is earliest in the code
// goes first, so groups meet again, and merge, where their paths do.
class WarpRunner {
 public:
  WarpRunner(const Kernel& kernel, Warp warp, Mask threads)
      : code_(kernel.instructions.data()), warp_(warp), threads_(threads) {}

  Warp& warp() { return warp_; }
  const Instruction& current() const { return code_[pc_]; }
  int64_t issued() const { return issued_; }

  void Restart() {
    alive_ = threads_;
    groups_ = {{0, threads_}};
  }

  // Returns the barrier at which the whole warp has stopped, or nothing once it has ended.
  std::optional<int64_t> RunToBarrier() {
    while (!groups_.empty()) {
      const auto next = std::find_if(groups_.begin(), groups_.end(),
                                     [](const Group& group) { return !group.waits; });
      if (next == groups_.end()) {
        throw Fault(cudaErrorLaunchFailure, "deadlock: threads of a warp wait at different places");
      }
      pc_ = next->pc;
      const Mask mask = next->mask;
      const auto later = groups_.erase(next);
      if (RunGroup(mask, later == groups_.end() ? INT64_MAX : later->pc)) return pc_;
    }
    return std::nullopt;
  }

 private:
  struct Group {
    int64_t pc;
    Mask mask;
    bool waits = false;
  };

  // Until the group splits, waits, ends or reaches `limit`. Returns whether it is at a barrier.
  bool RunGroup(Mask mask, int64_t limit) {
    while (pc_ < limit) {
      const Instruction& instruction = code_[pc_];
      ++issued_;
      const Mask active = instruction.guarded ? mask & GuardOf(instruction) : mask;
      if (instruction.flow == Flow::kNext) {
        if (active != 0) instruction.run(instruction, warp_, active);
      } else if (active == 0) {
        // A branch or an exit that no thread takes.
      } else if (instruction.flow == Flow::kBranch) {
        if (active == mask && instruction.offset > pc_) {
          pc_ = instruction.offset;
          continue;
        }
        Park({instruction.offset, active});
        Park({pc_ + 1, mask & ~active});
        return false;
      } else if (instruction.flow == Flow::kExit) {
        alive_ &= ~active;
        for (Group& group : groups_) group.waits = false;
        Park({pc_ + 1, mask & ~active});
        return false;
      } else if ((Awaited(instruction, mask) & ~mask) != 0) {
        Park({pc_, mask, /*waits=*/true});
        return false;
      } else if (instruction.flow == Flow::kBlockWait) {
        if (mask != threads_)
          throw Fault(cudaErrorLaunchFailure, "a barrier that some threads never reach");
        Park({pc_ + 1, mask});
        return true;
      } else {
        instruction.run(instruction, warp_, mask);
      }
      ++pc_;
    }
    Park({pc_, mask});
    return false;
  }

  Mask GuardOf(const Instruction& instruction) const {
    const Plane& plane = warp_.planes[instruction.guard.plane];
    Mask holds = 0;
    for (int lane = 0; lane < kLanes; ++lane) holds |= (plane[lane] & 1) << lane;
    return instruction.guard_negated ? ~holds : holds;
  }

  // The threads that must do this instruction together.
  Mask Awaited(const Instruction& instruction, Mask arrived) const {
    if (instruction.flow == Flow::kBlockWait) return alive_;
    const Operand members = instruction.operands[instruction.operand_count - 1];
    const Mask named = warp_.Read<Mask>(members)[__builtin_ctz(arrived)];  // It is never 0.
    if ((arrived & ~named) != 0)
      throw Fault(cudaErrorIllegalInstruction, "a thread is outside the mask");
    return named & alive_;
  }

  void Park(Group group) {
    if (group.mask == 0) return;
    const auto place = std::find_if(groups_.begin(), groups_.end(),
                                    [&](const Group& other) { return other.pc >= group.pc; });
    if (place != groups_.end() && place->pc == group.pc) {
      *place = {group.pc, place->mask | group.mask};
    } else {
      groups_.insert(place, group);
    }
  }

  const Instruction* code_;
  Warp warp_;
  Mask threads_;
  Mask alive_ = 0;
  int64_t pc_ = 0;
  int64_t issued_ = 0;
  std::vector<Group> groups_;  // By pc.
};

// Sets the planes of kSpecialRegisters[special] to value(lane).
template <class Value>
void SetSpecial(Warp& warp, int special, Value value) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const dim3 triple = value(lane);
    warp.planes[3 * special][lane] = triple.x;
    warp.planes[3 * special + 1][lane] = triple.y;
    warp.planes[3 * special + 2][lane] = triple.z;
  }
}

std::vector<WarpRunner> MakeWarps(const Launch& launch, SharedMemory& shared, GlobalView& global) {
  const Kernel& kernel = *launch.kernel;
  const auto threads = static_cast<int>(Volume(launch.threads));
  const int count = (threads + kLanes - 1) / kLanes;
  // Kept between launches, since it can take megabytes. A register starts with any value.
  thread_local std::vector<Plane> planes;
  planes.resize(std::max<size_t>(planes.size(), size_t{kernel.planes} * count));
  std::vector<WarpRunner> runners;
  for (int index = 0; index < count; ++index) {
    Warp warp = {&planes[size_t{kernel.planes} * index], index, launch.parameters, &shared,
                 &global};
    for (const auto& [plane, bits] : kernel.constants) {
      warp.planes[plane].fill(static_cast<uint32_t>(bits));
      warp.planes[plane + 1].fill(static_cast<uint32_t>(bits >> 32));
    }
    SetSpecial(warp, 0, [&](int lane) { return Position(index * kLanes + lane, launch.threads); });
    SetSpecial(warp, 1, [&](int) { return launch.threads; });
    SetSpecial(warp, 3, [&](int) { return launch.blocks; });
    runners.emplace_back(kernel, warp, kAllLanes >> std::max(0, (index + 1) * kLanes - threads));
  }
  return runners;
}

// Returns whether the block has stopped at a barrier, rather than ended.
bool RunToBarrier(const Kernel& kernel, std::vector<WarpRunner>& runners) {
  std::optional<int64_t> barrier;
  for (WarpRunner& runner : runners) {
    try {
      const std::optional<int64_t> stop = runner.RunToBarrier();
      if (&runner != &runners.front() && stop != barrier) {
        throw Fault(cudaErrorLaunchFailure, "a barrier that some threads never reach");
      }
      barrier = stop;
    } catch (const Fault& fault) {
      throw Fault(fault.code, fault.what() + (", at '" + std::string(runner.current().text)) +
                                  "' in " + kernel.name);
    }
  }
  return barrier.has_value();
}

}  // namespace

void CheckLimits(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  const auto check = [&](bool holds, const char* limit) {
    if (holds) return;
    throw Fault(cudaErrorInvalidConfiguration, "launch limit: " + kernel.name + " has " + limit);
  };
  const size_t shared_bytes = std::accumulate(
      kernel.shared_sizes.begin(), kernel.shared_sizes.end(), launch.dynamic_shared_bytes);
  check(Volume(launch.blocks) > 0 && Volume(launch.threads) > 0, "no threads");
  check(Volume(launch.threads) <= kernel.most_threads && launch.threads.z <= 64,
        "too many threads");
  check(launch.blocks.x <= INT32_MAX && launch.blocks.y <= 65535 && launch.blocks.z <= 65535,
        "too many blocks");
  check(shared_bytes <= 48 << 10, "too much shared memory");
}

int64_t Execute(const Launch& launch, GlobalView& global) {
  SharedMemory shared(*launch.kernel, launch.dynamic_shared_bytes);
  std::vector<WarpRunner> runners = MakeWarps(launch, shared, global);
  for (uint64_t block = Volume(launch.blocks); block-- > 0;) {
    const dim3 position = Position(block, launch.blocks);
    shared.StartBlock();
    for (WarpRunner& runner : runners) {
      SetSpecial(runner.warp(), 2, [&](int) { return position; });
      runner.Restart();
    }
    while (RunToBarrier(*launch.kernel, runners)) shared.PassBlockBarrier();
  }
  int64_t issued = 0;
  for (const WarpRunner& runner : runners) issued += runner.issued();
  return issued;
}

}  // namespace gpusim
