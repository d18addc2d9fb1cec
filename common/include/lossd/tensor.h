#ifndef LOSSD_TENSOR_H_
#define LOSSD_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lossd/dtype.h"

namespace lossd {

using Shape = std::vector<int64_t>;

// Such as "float32". Empty for a value that is not a DType.
std::string_view DTypeName(DType type);
std::optional<DType> ParseDType(std::string_view name);

// Sizes saturate here, far above any memory, so that sums of them cannot overflow.
inline constexpr int64_t kTooLarge = int64_t{1} << 48;

// Both treat a negative dimension as too large.
int64_t ElementCount(std::span<const int64_t> shape);
int64_t ByteCount(DType type, std::span<const int64_t> shape);

// Such as "[10,5]" and "float32[10,5]".
std::string FormatShape(std::span<const int64_t> shape);
std::string FormatType(DType type, std::span<const int64_t> shape);

// Row-major, little-endian elements. Copies share the bytes.
struct Tensor {
  // Borrows `values`, which must outlive every use of the result. `T` must be how `dtype` is
  // stored.
  template <class T>
  static Tensor Borrow(DType dtype, Shape shape, const std::vector<T>& values) {
    return {dtype, std::move(shape), std::as_bytes(std::span(values))};
  }
  template <class T>
  static Tensor Borrow(DType dtype, Shape shape, std::vector<T>&& values) = delete;

  // The same for contiguous elements in a GPU's memory.
  static Tensor BorrowFromGpu(DType dtype, Shape shape, const void* address) {
    return {.dtype = dtype, .shape = std::move(shape), .gpu_address = address};
  }

  // The bytes as elements. Those of a result are aligned for any type.
  template <class T>
  std::span<const T> values() const {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  DType dtype = DType::kFloat32;
  Shape shape;
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;  // Keeps the elements alive; null if they are borrowed.
  const void* gpu_address = nullptr;  // If set, the elements are there, and `bytes` is empty.
};

}  // namespace lossd

#endif  // LOSSD_TENSOR_H_
