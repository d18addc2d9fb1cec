#include <algorithm>
#include <limits>

#include "tests/gpusim/lanewise.h"

namespace gpusim {
namespace {

// Wrapping arithmetic is done in this type, since C++ leaves signed overflow undefined.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T>
constexpr uint32_t kBits = 8 * sizeof(T);

template <class T>
std::string Suffix() {
  return (std::is_signed_v<T> ? ".s" : ".u") + std::to_string(kBits<T>);
}

// The cases that would trap on the host. PTX gives them no defined value.
template <class T>
bool CannotDivide(T a, T b) {
  return b == 0 ||
         (std::is_signed_v<T> && b == static_cast<T>(-1) && a == std::numeric_limits<T>::min());
}

// Instructions that differ between signed and unsigned.
template <class T>
void AddOrdered(InstructionSet& set) {
  const std::string type = Suffix<T>();
  set["min" + type] = Lanewise([](T a, T b) { return std::min(a, b); });
  set["max" + type] = Lanewise([](T a, T b) { return std::max(a, b); });
  set["setp.lt" + type] = Lanewise([](T a, T b) { return a < b; });
  set["setp.le" + type] = Lanewise([](T a, T b) { return a <= b; });
  set["setp.gt" + type] = Lanewise([](T a, T b) { return a > b; });
  set["setp.ge" + type] = Lanewise([](T a, T b) { return a >= b; });
  set["div" + type] = Lanewise([](T a, T b) -> T { return CannotDivide(a, b) ? -1 : a / b; });
  set["rem" + type] = Lanewise([](T a, T b) -> T { return CannotDivide(a, b) ? -1 : a % b; });
  set["shr" + type] = Lanewise([](T a, uint32_t count) -> T {
    return std::is_unsigned_v<T> && count >= kBits<T> ? 0 : a >> std::min(count, kBits<T> - 1);
  });
}

template <class T>
void AddWidth(InstructionSet& set) {
  using Signed = std::make_signed_t<T>;
  using W = Wrapping<T>;
  AddOrdered<T>(set);
  AddOrdered<Signed>(set);
  const std::string untyped = ".b" + std::to_string(kBits<T>);
  for (const std::string& type : {Suffix<T>(), Suffix<Signed>()}) {
    set["add" + type] = Lanewise([](T a, T b) -> T { return a + b; });
    set["sub" + type] = Lanewise([](T a, T b) -> T { return a - b; });
    set["mul.lo" + type] = Lanewise([](T a, T b) -> T { return W{a} * b; });
    set["mad.lo" + type] = Lanewise([](T a, T b, T c) -> T { return W{a} * b + c; });
  }
  for (const std::string& type : {Suffix<T>(), Suffix<Signed>(), untyped}) {
    set["mov" + type] = Lanewise([](T a) { return a; });
    set["selp" + type] = Lanewise([](T a, T b, bool first) { return first ? a : b; });
    set["setp.eq" + type] = Lanewise([](T a, T b) { return a == b; });
    set["setp.ne" + type] = Lanewise([](T a, T b) { return a != b; });
  }
  set["neg" + Suffix<Signed>()] = Lanewise([](T a) -> T { return 0 - a; });
  set["and" + untyped] = Lanewise([](T a, T b) -> T { return a & b; });
  set["or" + untyped] = Lanewise([](T a, T b) -> T { return a | b; });
  set["xor" + untyped] = Lanewise([](T a, T b) -> T { return a ^ b; });
  set["not" + untyped] = Lanewise([](T a) -> T { return ~a; });
  set["shl" + untyped] =
      Lanewise([](T a, uint32_t count) -> T { return count >= kBits<T> ? 0 : W{a} << count; });
}

template <class To, class... From>
void AddConversionsTo(InstructionSet& set) {
  ((set["cvt" + Suffix<To>() + Suffix<From>()] =
        Lanewise([](From a) { return static_cast<To>(a); })),
   ...);
}

template <class... To>
void AddConversions(InstructionSet& set) {
  (AddConversionsTo<To, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>(
       set),
   ...);
}

// `mov` with braces, which the parser renames.
template <class Whole, class Half>
void AddPacking(InstructionSet& set) {
  const std::string type = ".b" + std::to_string(kBits<Whole>);
  set["pack" + type] =
      Lanewise([](Half low, Half high) -> Whole { return Whole{high} << kBits<Half> | low; });
  const Handler unpack = [](const Instruction& instruction, Warp& warp, Mask mask) {
    const Source<Whole> whole = warp.Read<Whole>(instruction.operands[2]);
    Lanes<Half> halves[2];
    for (int lane = 0; lane < kLanes; ++lane) {
      halves[0][lane] = static_cast<Half>(whole[lane]);
      halves[1][lane] = static_cast<Half>(whole[lane] >> kBits<Half>);
    }
    for (const int half : {0, 1}) warp.Write(instruction.operands[half], halves[half], mask);
  };
  set["unpack" + type] = {unpack, 3};
}

// `base`, with the lowest bits of `a` from its bit `first` on.
template <class T>
T Inserted(T a, T base, uint32_t first, uint32_t length) {
  constexpr uint32_t kBits = 8 * sizeof(T);
  if (first % 256 >= kBits || length % 256 == 0) return base;
  const T field = ~T{0} >> (kBits - std::min(length % 256, kBits)) << first % 256;
  return (base & ~field) | (a << first % 256 & field);
}

void AddBitInstructions(InstructionSet& set) {
  set["popc.b32"] = Lanewise([](uint32_t a) { return std::popcount(a); });
  set["brev.b32"] = Lanewise([](uint32_t a) {
    uint32_t reversed = 0;
    for (int bit = 0; bit < 32; ++bit) reversed |= (a >> bit & 1) << (31 - bit);
    return reversed;
  });
  set["bfind.shiftamt.u32"] =
      Lanewise([](uint32_t a) { return a == 0 ? -1 : std::countl_zero(a); });
  // Bit n of `table` is the result where a, b and c are the binary digits of n.
  set["lop3.b32"] = Lanewise([](uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
    uint32_t result = 0;
    for (int n = 0; n < 8; ++n) {
      const uint32_t where =
          ((n & 4) != 0 ? a : ~a) & ((n & 2) != 0 ? b : ~b) & ((n & 1) != 0 ? c : ~c);
      result |= where & (0U - (table >> n & 1));
    }
    return result;
  });
  set["bfi.b32"] = Lanewise([](uint32_t a, uint32_t base, uint32_t first, uint32_t length) {
    return Inserted(a, base, first, length);
  });
  set["bfi.b64"] = Lanewise([](uint64_t a, uint64_t base, uint32_t first, uint32_t length) {
    return Inserted(a, base, first, length);
  });
  // Each nibble of `picks` names one of the eight bytes, and with its top bit asks for the sign.
  set["prmt.b32"] = Lanewise([](uint32_t low, uint32_t high, uint32_t picks) {
    uint32_t result = 0;
    for (int n = 0; n < 4; ++n, picks >>= 4) {
      const auto byte =
          static_cast<uint32_t>((uint64_t{high} << 32 | low) >> (picks % 8 * 8) & 0xff);
      result |= ((picks & 8) != 0 ? (byte >> 7) * 0xff : byte) << (8 * n);
    }
    return result;
  });
  set["shf.l.wrap.b32"] = Lanewise([](uint32_t low, uint32_t high, uint32_t count) {
    return static_cast<uint32_t>((uint64_t{high} << 32 | low) << (count % 32) >> 32);
  });
}

}  // namespace

void AddIntegerInstructions(InstructionSet& set) {
  AddWidth<uint16_t>(set);
  AddWidth<uint32_t>(set);
  AddWidth<uint64_t>(set);
  AddConversions<int16_t, int32_t, int64_t, uint16_t, uint32_t, uint64_t>(set);
  AddPacking<uint32_t, uint16_t>(set);
  AddPacking<uint64_t, uint32_t>(set);
  AddBitInstructions(set);
  set["mul.wide.u32"] = Lanewise([](uint32_t a, uint32_t b) { return uint64_t{a} * b; });
  set["mul.wide.s32"] = Lanewise([](int32_t a, int32_t b) { return int64_t{a} * b; });
  set["cvta.to.global.u64"] = set["mov.u64"];
  set["mov.pred"] = Lanewise([](bool a) { return a; });
  set["not.pred"] = Lanewise([](bool a) { return !a; });
  set["xor.pred"] = Lanewise([](bool a, bool b) { return a != b; });
  // A predicate's plane holds only 0 and 1.
  set["and.pred"] = set["and.b32"];
  set["or.pred"] = set["or.b32"];
}

}  // namespace gpusim
