#include "kernels/cpu/tiles.h"

namespace lossd::kernels::LOSSD_ISA {
namespace {

using HalfBitsTag = hn::Rebind<uint16_t, FloatTag>;
using Float16Tag = hn::Rebind<hwy::float16_t, FloatTag>;

// The elements that whole vectors cover.
int64_t VectorPart(Slice slice) { return slice.stride == 1 ? slice.count / kLanes * kLanes : 0; }

}  // namespace

void Widen(FloatsIn in, Slice slice, float* to) {
  const int64_t whole = VectorPart(slice);
  int64_t i = 0;
  if (in.type == DType::kFloat32) {
    const auto* from = static_cast<const float*>(in.data) + slice.start;
    for (; i < whole; i += kLanes) WholeVector::Store(WholeVector::Load(from + i), to + i);
    for (; i < slice.count; ++i) to[i] = from[i * slice.stride];
  } else if (in.type == DType::kBfloat16) {
    const auto* from = static_cast<const uint16_t*>(in.data) + slice.start;
    for (; i < whole; i += kLanes) {
      const Bits bits = hn::PromoteTo(BitsTag(), hn::LoadU(HalfBitsTag(), from + i));
      WholeVector::Store(FromBits(bits << 16), to + i);
    }
  } else if (in.type == DType::kFloat16) {
    const auto* from = static_cast<const hwy::float16_t*>(in.data) + slice.start;
    for (; i < whole; i += kLanes) {
      WholeVector::Store(hn::PromoteTo(FloatTag(), hn::LoadU(Float16Tag(), from + i)), to + i);
    }
  }
  for (; i < slice.count; ++i) to[i] = Load(in, slice.start + i * slice.stride);
}

// Finds the index once for each stretch over which the values are adjacent, or all the same.
void Widen(const Broadcast& in, Slice slice, float* to) {
  const bool adjacent = in.run_count > 0 && in.runs[0].inner == 1;
  const int64_t stretch = in.run_count == 0 ? INT64_MAX
                          : adjacent        ? in.runs[0].size
                                            : in.runs[0].inner;
  for (int64_t done = 0, count = 0; done < slice.count; done += count) {
    const int64_t i = slice.start + done;
    count = Least(slice.count - done, stretch - i % stretch);
    if (adjacent) {
      Widen(in.values, {IndexOf(in, i), count}, to + done);
    } else {
      const Floats value = Load(in.values, IndexOf(in, i));
      ForEachVector(count, [&](int64_t n, auto vector) { vector.Store(value, to + done + n); });
    }
  }
}

void Narrow(const float* from, FloatsOut out, Slice slice) {
  const int64_t whole = VectorPart(slice);
  int64_t i = 0;
  if (out.type == DType::kFloat32) {
    auto* to = static_cast<float*>(out.data) + slice.start;
    for (; i < whole; i += kLanes) WholeVector::Store(WholeVector::Load(from + i), to + i);
    for (; i < slice.count; ++i) to[i * slice.stride] = from[i];
  } else if (out.type == DType::kBfloat16) {
    auto* to = static_cast<uint16_t*>(out.data) + slice.start;
    for (; i < whole; i += kLanes) {
      // Highway's own demotion would keep a NaN's payload.
      const Bits rounded = RoundToBfloat16(WholeVector::Load(from + i));
      const auto as_signed = hn::BitCast(hn::RebindToSigned<FloatTag>(), rounded.raw);
      hn::StoreU(hn::DemoteTo(HalfBitsTag(), as_signed), HalfBitsTag(), to + i);
    }
  } else if (out.type == DType::kFloat16) {
    auto* to = static_cast<hwy::float16_t*>(out.data) + slice.start;
    for (; i < whole; i += kLanes) {
      hn::StoreU(hn::DemoteTo(Float16Tag(), WholeVector::Load(from + i).raw), Float16Tag(), to + i);
    }
  }
  for (; i < slice.count; ++i) Store(out, slice.start + i * slice.stride, from[i]);
}

}  // namespace lossd::kernels::LOSSD_ISA
