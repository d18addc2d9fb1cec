#include <algorithm>
#include <cstring>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/instruction_set.h"
#include "tests/gpusim/warp.h"

namespace gpusim {
namespace {

enum class Space : uint8_t { kParameter, kShared, kGlobal };

template <Space kSpace>
std::byte* Resolve(Warp& warp, int lane, uint64_t address, uint32_t size, bool writes) {
  if (address % size != 0) {
    throw Fault(cudaErrorMisalignedAddress,
                "misaligned access of " + std::to_string(size) + " bytes");
  }
  if constexpr (kSpace == Space::kGlobal) return warp.global->Bytes(address, size);
  if constexpr (kSpace == Space::kShared) {
    return warp.shared->Access(address, size, warp.index * kLanes + lane, writes);
  }
  if (address >= warp.parameters.size() || address + size > warp.parameters.size()) {
    throw Fault(cudaErrorIllegalAddress, "out of bounds in the parameters");
  }
  return const_cast<std::byte*>(&warp.parameters[address]);  // No instruction writes there.
}

// Calls use(lane, bytes) for each thread, after the checks of its space.
template <Space kSpace, uint32_t kSize, class Use>
void Access(const Instruction& instruction, Operand base, Warp& warp, Mask mask, bool writes,
            Use use) {
  using Address = std::conditional_t<kSpace == Space::kGlobal, uint64_t, uint32_t>;
  const Source<Address> bases = warp.Read<Address>(base);
  Lanes<uint64_t> addresses;
  size_t count = 0;
  ForEachLane(mask, [&](int lane) {
    const auto address = static_cast<Address>(bases[lane] + instruction.offset);
    addresses[count++] = address;
    use(lane, Resolve<kSpace>(warp, lane, address, kSize, writes));
  });
  if (kSpace == Space::kGlobal && warp.global->counts())
    warp.global->Count({addresses.data(), count}, kSize);
}

template <Space kSpace, class T, int kCount>
void Load(const Instruction& instruction, Warp& warp, Mask mask) {
  Lanes<T> values[kCount] = {};
  Access<kSpace, kCount * sizeof(T)>(instruction, instruction.operands[kCount], warp, mask, false,
                                     [&](int lane, const std::byte* bytes) {
                                       for (int i = 0; i < kCount; ++i)
                                         std::memcpy(&values[i][lane], bytes + i * sizeof(T),
                                                     sizeof(T));
                                     });
  for (int i = 0; i < kCount; ++i) warp.Write(instruction.operands[i], values[i], mask);
}

template <Space kSpace, class T, int kCount>
void Store(const Instruction& instruction, Warp& warp, Mask mask) {
  Access<kSpace, kCount * sizeof(T)>(
      instruction, instruction.operands[0], warp, mask, true, [&](int lane, std::byte* bytes) {
        for (int i = 0; i < kCount; ++i) {
          const T value = warp.Read<T>(instruction.operands[1 + i])[lane];
          std::memcpy(bytes + i * sizeof(T), &value, sizeof(T));
        }
      });
}

template <class T, class Update>
void Atomic(const Instruction& instruction, Warp& warp, Mask mask) {
  Lanes<T> before = {};
  Access<Space::kGlobal, sizeof(T)>(
      instruction, instruction.operands[1], warp, mask, true, [&](int lane, std::byte* bytes) {
        std::memcpy(&before[lane], bytes, sizeof(T));
        const T after = Update()(before[lane], warp.Read<T>(instruction.operands[2])[lane]);
        std::memcpy(bytes, &after, sizeof(T));
      });
  warp.Write(instruction.operands[0], before, mask);
}

template <class T, int kCount>
void AddVector(InstructionSet& set, const std::string& type) {
  const std::string suffix = (kCount == 1 ? "." : ".v" + std::to_string(kCount) + ".") + type;
  set["ld.param" + suffix] = {Load<Space::kParameter, T, kCount>, kCount + 1};
  // A pointer that was itself loaded names no space. No kernel turns a shared address into one.
  set["ld" + suffix] = set["ld.global" + suffix] = {Load<Space::kGlobal, T, kCount>, kCount + 1};
  set["st" + suffix] = set["st.global" + suffix] = set["st.global.wb" + suffix] =
      set["st.global.cs" + suffix] = {Store<Space::kGlobal, T, kCount>, kCount + 1};
  // Races are tracked by the word.
  if constexpr (kCount * sizeof(T) >= 4) {
    set["ld.shared" + suffix] = {Load<Space::kShared, T, kCount>, kCount + 1};
    set["st.shared" + suffix] = {Store<Space::kShared, T, kCount>, kCount + 1};
  }
}

template <class T>
void AddType(InstructionSet& set, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    AddVector<T, 1>(set, name);
    AddVector<T, 2>(set, name);
    if constexpr (sizeof(T) <= 4) AddVector<T, 4>(set, name);
  }
}

}  // namespace

void AddMemoryInstructions(InstructionSet& set) {
  AddType<uint8_t>(set, {"u8", "b8"});
  AddType<uint16_t>(set, {"u16", "b16"});
  AddType<uint32_t>(set, {"u32", "b32", "f32"});
  AddType<uint64_t>(set, {"u64", "b64", "s64", "f64"});
  AddVector<int8_t, 1>(set, "s8");
  AddVector<int16_t, 1>(set, "s16");
  AddVector<int32_t, 1>(set, "s32");
  const auto least = [](int64_t a, int64_t b) { return std::min(a, b); };
  set["atom.global.min.s64"] = {Atomic<int64_t, decltype(least)>, 3};
  set["atom.global.add.u64"] = {Atomic<uint64_t, std::plus<>>, 3};
}

}  // namespace gpusim
