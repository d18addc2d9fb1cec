// Loads and stores of single elements, by their run-time type.

#ifndef LOSSD_KERNELS_MATH_ELEMENTS_H_
#define LOSSD_KERNELS_MATH_ELEMENTS_H_

#include "kernels/math/rounding.h"
#include "kernels/primitives.h"

namespace lossd::kernels {

LOSSD_INLINE float Load(FloatsIn in, int64_t i) {
  switch (in.type) {
    case DType::kBfloat16:
      return FromBfloat16(static_cast<const uint16_t*>(in.data)[i]);
    case DType::kFloat16:
      return FromFloat16(static_cast<const uint16_t*>(in.data)[i]);
    case DType::kFloat64:
      return static_cast<float>(static_cast<const double*>(in.data)[i]);
    default:
      return static_cast<const float*>(in.data)[i];
  }
}

// An optional weight: 1 where none was given.
LOSSD_INLINE float LoadWeight(FloatsIn weights, int64_t i) {
  return weights.data == nullptr ? 1.0F : Load(weights, i);
}

// Which of the values goes with the larger tensor's element `i`.
LOSSD_INLINE int64_t IndexOf(const Broadcast& broadcast, int64_t i) {
  int64_t index = 0;
  int64_t stride = 1;
  for (int n = 0; n < broadcast.run_count; ++n) {
    const Broadcast::Run& run = broadcast.runs[n];
    index += i / run.inner % run.size * stride;
    stride *= run.size;
  }
  return index;
}

// Whether each of `count` elements has a value of its own.
LOSSD_INLINE bool IsWhole(const Broadcast& broadcast, int64_t count) {
  return broadcast.run_count == 1 && broadcast.runs[0].size == count;
}

// 0 where no gradient is wanted.
LOSSD_INLINE float Load(Upstream upstream, int64_t loss) {
  if (upstream.values.data == nullptr) return 0.0F;
  return Load(upstream.values, upstream.per_loss ? loss : 0);
}

// Does nothing for an optional output that is not wanted.
LOSSD_INLINE void Store(FloatsOut out, int64_t i, float value) {
  if (out.data == nullptr) return;
  if (out.type == DType::kFloat32) {
    static_cast<float*>(out.data)[i] = Canonical(value);
  } else {
    static_cast<uint16_t*>(out.data)[i] =
        out.type == DType::kBfloat16 ? RoundToBfloat16(value) : RoundToFloat16(value);
  }
}

LOSSD_INLINE int64_t InStart(const CopyRows& args, int64_t row) {
  return (args.in_rows != nullptr ? args.in_rows[row] : row) * args.in_stride;
}

LOSSD_INLINE int64_t OutStart(const CopyRows& args, int64_t row) {
  return (args.out_rows != nullptr ? args.out_rows[row] : row) * args.out_stride;
}

LOSSD_INLINE int64_t Load(IndicesIn in, int64_t i) {
  switch (in.type) {
    case DType::kInt32:
      return static_cast<const int32_t*>(in.data)[i];
    case DType::kInt16:
      return static_cast<const int16_t*>(in.data)[i];
    case DType::kInt8:
      return static_cast<const int8_t*>(in.data)[i];
    case DType::kUint64: {
      // Saturates, so that a huge index cannot pass for a negative ignore_index.
      const uint64_t value = static_cast<const uint64_t*>(in.data)[i];
      return value > INT64_MAX ? INT64_MAX : static_cast<int64_t>(value);
    }
    case DType::kUint32:
      return static_cast<const uint32_t*>(in.data)[i];
    case DType::kUint16:
      return static_cast<const uint16_t*>(in.data)[i];
    case DType::kUint8:
      return static_cast<const uint8_t*>(in.data)[i];
    case DType::kBool:
      return static_cast<const uint8_t*>(in.data)[i] != 0 ? 1 : 0;
    default:
      return static_cast<const int64_t*>(in.data)[i];
  }
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_MATH_ELEMENTS_H_
