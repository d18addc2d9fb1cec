#ifndef LOSSD_DTYPE_H_
#define LOSSD_DTYPE_H_

#include <cstdint>

namespace lossd {

// The element types. The numbers are those of the wire's `DType`.
enum class DType : uint8_t {
  kFloat32 = 1,
  kBfloat16 = 2,
  kFloat16 = 3,
  kFloat64 = 4,
  kInt64 = 5,
  kInt32 = 6,
  kInt16 = 7,
  kInt8 = 8,
  kUint64 = 9,
  kUint32 = 10,
  kUint16 = 11,
  kUint8 = 12,
  kBool = 13,
};

constexpr bool IsFloat(DType type) { return type <= DType::kFloat64; }

constexpr int ElementSize(DType type) {
  switch (type) {
    case DType::kFloat64:
    case DType::kInt64:
    case DType::kUint64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
    case DType::kUint32:
      return 4;
    case DType::kBfloat16:
    case DType::kFloat16:
    case DType::kInt16:
    case DType::kUint16:
      return 2;
    default:
      return 1;
  }
}

}  // namespace lossd

#endif  // LOSSD_DTYPE_H_
