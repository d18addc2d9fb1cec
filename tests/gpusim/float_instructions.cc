// IEEE arithmetic of the host, which this file must be compiled not to contract, with a GPU's NaN.

#include <algorithm>
#include <cmath>

#include "tests/gpusim/lanewise.h"

namespace gpusim {
namespace {

float WithGpuNan(float x) { return std::isnan(x) ? std::bit_cast<float>(0x7fffffffU) : x; }

// These ignore one NaN, and put +0 above -0.
float Larger(float a, float b) {
  if (a == b) return std::signbit(a) ? b : a;
  return WithGpuNan(a > b || std::isnan(b) ? a : b);
}
float Smaller(float a, float b) { return WithGpuNan(-Larger(-a, -b)); }

// The compiler's own conversions.
uint16_t ToHalf(float x) {
  return std::isnan(x) ? 0x7fff : std::bit_cast<uint16_t>(static_cast<_Float16>(x));
}
float FromHalf(uint16_t bits) { return WithGpuNan(std::bit_cast<_Float16>(bits)); }

void AddComparisons(InstructionSet& set) {
  set["setp.eq.f32"] = Lanewise([](float a, float b) { return a == b; });
  set["setp.ne.f32"] = Lanewise([](float a, float b) { return std::islessgreater(a, b); });
  set["setp.lt.f32"] = Lanewise([](float a, float b) { return a < b; });
  set["setp.le.f32"] = Lanewise([](float a, float b) { return a <= b; });
  set["setp.gt.f32"] = Lanewise([](float a, float b) { return a > b; });
  set["setp.ge.f32"] = Lanewise([](float a, float b) { return a >= b; });
  // Those that end in "u" hold also for a NaN.
  set["setp.equ.f32"] = Lanewise([](float a, float b) { return !std::islessgreater(a, b); });
  set["setp.neu.f32"] = Lanewise([](float a, float b) { return a != b; });
  set["setp.ltu.f32"] = Lanewise([](float a, float b) { return !(a >= b); });
  set["setp.leu.f32"] = Lanewise([](float a, float b) { return !(a > b); });
  set["setp.gtu.f32"] = Lanewise([](float a, float b) { return !(a <= b); });
  set["setp.geu.f32"] = Lanewise([](float a, float b) { return !(a < b); });
  set["setp.num.f32"] = Lanewise([](float a, float b) { return !std::isunordered(a, b); });
  set["setp.nan.f32"] = Lanewise([](float a, float b) { return std::isunordered(a, b); });
}

}  // namespace

void AddFloatInstructions(InstructionSet& set) {
  set["add.rn.f32"] = Lanewise([](float a, float b) { return WithGpuNan(a + b); });
  set["sub.rn.f32"] = Lanewise([](float a, float b) { return WithGpuNan(a - b); });
  set["mul.rn.f32"] = Lanewise([](float a, float b) { return WithGpuNan(a * b); });
  set["div.rn.f32"] = Lanewise([](float a, float b) { return WithGpuNan(a / b); });
  set["fma.rn.f32"] =
      Lanewise([](float a, float b, float c) { return WithGpuNan(std::fma(a, b, c)); });
  set["rcp.rn.f32"] = Lanewise([](float a) { return WithGpuNan(1 / a); });
  set["sqrt.rn.f32"] = Lanewise([](float a) { return WithGpuNan(std::sqrt(a)); });
  set["neg.f32"] = Lanewise([](float a) { return WithGpuNan(-a); });
  set["abs.f32"] = Lanewise([](float a) { return WithGpuNan(std::fabs(a)); });
  set["max.f32"] = Lanewise([](float a, float b) { return Larger(a, b); });
  set["min.f32"] = Lanewise([](float a, float b) { return Smaller(a, b); });
  set["mov.f32"] = Lanewise([](uint32_t a) { return a; });
  set["selp.f32"] = Lanewise([](uint32_t a, uint32_t b, bool first) { return first ? a : b; });
  set["cvt.rn.f32.f64"] = Lanewise([](double a) { return WithGpuNan(static_cast<float>(a)); });
  set["cvt.rn.f32.s32"] = Lanewise([](int32_t a) { return static_cast<float>(a); });
  set["cvt.rn.f32.u32"] = Lanewise([](uint32_t a) { return static_cast<float>(a); });
  set["cvt.rn.f32.s64"] = Lanewise([](int64_t a) { return static_cast<float>(a); });
  set["cvt.rzi.s32.f32"] = Lanewise([](float a) {
    return std::isnan(a) ? 0 : static_cast<int32_t>(std::clamp<double>(a, INT32_MIN, INT32_MAX));
  });
  set["cvt.rzi.u32.f32"] = Lanewise([](float a) {
    return std::isnan(a) ? 0 : static_cast<uint32_t>(std::clamp<double>(a, 0, UINT32_MAX));
  });
  set["cvt.rni.f32.f32"] = Lanewise([](float a) { return WithGpuNan(std::nearbyint(a)); });
  set["cvt.rmi.f32.f32"] = Lanewise([](float a) { return WithGpuNan(std::floor(a)); });
  set["cvt.rpi.f32.f32"] = Lanewise([](float a) { return WithGpuNan(std::ceil(a)); });
  set["cvt.rn.f16.f32"] = Lanewise([](float a) { return ToHalf(a); });
  set["cvt.f32.f16"] = Lanewise([](uint16_t a) { return FromHalf(a); });
  AddComparisons(set);
}

}  // namespace gpusim
