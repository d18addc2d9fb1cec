// Branches, barriers, and the instructions that a warp's threads do together.

#include "tests/gpusim/fault.h"
#include "tests/gpusim/instruction_set.h"
#include "tests/gpusim/warp.h"

namespace gpusim {
namespace {

enum class Shuffle : uint8_t { kUp, kDown, kButterfly, kIndex };

// The lane to read, or -1 if it is out of range. `bounds` packs a clamp and a mask of segments.
template <Shuffle kMode>
int SourceLane(int lane, uint32_t distance, uint32_t bounds) {
  const int b = static_cast<int>(distance % kLanes);
  const int segments = static_cast<int>(bounds >> 8) % kLanes;
  const int limit = (lane & segments) | (static_cast<int>(bounds % kLanes) & ~segments);
  if (kMode == Shuffle::kUp) return lane - b >= limit ? lane - b : -1;
  int source = (lane & segments) | (b & ~segments);
  if (kMode == Shuffle::kDown) source = lane + b;
  if (kMode == Shuffle::kButterfly) source = lane ^ b;
  return source <= limit ? source : -1;
}

template <Shuffle kMode>
void RunShuffle(const Instruction& instruction, Warp& warp, Mask mask) {
  const auto values = warp.Read<uint32_t>(instruction.operands[2]);
  const auto distances = warp.Read<uint32_t>(instruction.operands[3]);
  const auto bounds = warp.Read<uint32_t>(instruction.operands[4]);
  Lanes<uint32_t> results;
  Lanes<uint32_t> in_range;
  Mask read = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int source = SourceLane<kMode>(lane, distances[lane], bounds[lane]);
    const int from = source < 0 ? lane : source;
    in_range[lane] = source < 0 ? 0 : 1;
    results[lane] = values[from];
    read |= (mask >> lane & 1) << from;
  }
  if ((read & ~mask) != 0)
    throw Fault(cudaErrorIllegalInstruction, "a shuffle reads an absent thread");
  warp.Write(instruction.operands[0], results, mask);
  warp.Write(instruction.operands[1], in_range, mask);
}

void MatchAny(const Instruction& instruction, Warp& warp, Mask mask) {
  const auto values = warp.Read<uint32_t>(instruction.operands[1]);
  Lanes<Mask> peers = {};
  for (int other = 0; other < kLanes; ++other) {
    for (int lane = 0; lane < kLanes; ++lane) {
      peers[lane] |= values[lane] == values[other] ? mask & Mask{1} << other : 0;
    }
  }
  warp.Write(instruction.operands[0], peers, mask);
}

void VoteAny(const Instruction& instruction, Warp& warp, Mask mask) {
  const auto votes = warp.Read<uint32_t>(instruction.operands[1]);
  uint32_t any = 0;
  ForEachLane(mask, [&](int lane) { any |= votes[lane]; });
  Lanes<uint32_t> results;
  results.fill(any);
  warp.Write(instruction.operands[0], results, mask);
}

void WarpBarrier(const Instruction& /*instruction*/, Warp& warp, Mask mask) {
  // The race check has one clock for a whole warp.
  if (mask != kAllLanes) throw Fault(cudaErrorIllegalInstruction, "a barrier for part of a warp");
  warp.shared->PassWarpBarrier(warp.index);
}

}  // namespace

void AddControlInstructions(InstructionSet& set) {
  set["bra"] = set["bra.uni"] = {nullptr, 0, Flow::kBranch};
  set["ret"] = {nullptr, 0, Flow::kExit};
  set["bar.sync"] = {nullptr, 1, Flow::kBlockWait};
  set["bar.warp.sync"] = {WarpBarrier, 1, Flow::kWarpWait};
  set["match.any.sync.b32"] = {MatchAny, 3, Flow::kWarpWait};
  set["vote.sync.any.pred"] = {VoteAny, 3, Flow::kWarpWait};
  set["shfl.sync.up.b32"] = {RunShuffle<Shuffle::kUp>, 6, Flow::kWarpWait};
  set["shfl.sync.down.b32"] = {RunShuffle<Shuffle::kDown>, 6, Flow::kWarpWait};
  set["shfl.sync.bfly.b32"] = {RunShuffle<Shuffle::kButterfly>, 6, Flow::kWarpWait};
  set["shfl.sync.idx.b32"] = {RunShuffle<Shuffle::kIndex>, 6, Flow::kWarpWait};
}

}  // namespace gpusim
