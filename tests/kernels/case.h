#ifndef LOSSD_TESTS_KERNELS_CASE_H_
#define LOSSD_TESTS_KERNELS_CASE_H_

#include <cstring>
#include <random>
#include <string>

#include "tests/kernels/backend.h"

namespace lossd::kernels {

inline constexpr int64_t kMost = 150'000;  // About the elements of a case's largest tensor.
inline constexpr int64_t kIgnored = -100;

// The address at which a tensor would start, if `part` were its elements from `first` on. So a
// case can index past 2^32 without the memory.
template <class Pointer>
Pointer Before(Pointer part, DType type, int64_t first) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<Pointer>(reinterpret_cast<uintptr_t>(part) - first * ElementSize(type));
}

// Draws the arguments of primitives, and runs them on a backend. A seed gives the same draws
// everywhere, as long as no two are arguments of one call, whose order C++ leaves open.
//
// Each block starts at any alignment of its type, and ends where its memory does.
class Case {
 public:
  // How much of a block must be the same on every backend.
  enum class Promise : uint8_t { kBits, kBitsButOfNans, kNothing };

  Case(uint64_t seed, Backend& backend)
      : seed_(seed), random_(seed), special_values_(seed % 3 == 0), backend_(backend) {}

  int64_t Below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }
  bool OneIn(int64_t count) { return Below(count) == 0; }
  template <class T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(std::ssize(choices))];
  }

  // One of the sizes at which kernels change course, and at most `most`.
  int64_t Size(int64_t most);
  std::vector<int64_t> ValuesBelow(int64_t bound, int64_t count);

  // Of any type, and in a third of the cases with infinities, NaNs, zeros and subnormals.
  FloatsIn Floats(int64_t count, double lowest = -4, double highest = 4);
  float* Floats32(int64_t count, double lowest = -4, double highest = 4);

  // In any type that holds the values.
  IndicesIn Indices(const std::vector<int64_t>& values);
  int64_t* Int64s(const std::vector<int64_t>& values) { return Copy(values); }

  template <class T>
  T* Copy(const std::vector<T>& values, Promise promise = Promise::kBits) {
    const auto bytes = std::as_bytes(std::span(values));
    return static_cast<T*>(Place({bytes.begin(), bytes.end()}, sizeof(T), promise));
  }

  FloatsOut Out(int64_t count);
  template <class T>
  T* Space(int64_t count, Promise promise = Promise::kBits) {
    return static_cast<T*>(Place(Bytes(count * sizeof(T), std::byte{0x3c}), sizeof(T), promise));
  }

  // Aligned to 16, for what each backend lays out in its own way.
  template <class T>
  T* OpaqueSpace(int64_t count) {
    return static_cast<T*>(Place(Bytes(count * sizeof(T), std::byte{0x3c}), 16, Promise::kNothing));
  }

  FloatsOut MaybeOut(int64_t count) { return OneIn(4) ? FloatsOut{} : Out(count); }
  Upstream AnyUpstream(int64_t losses);

  // With some that are kIgnored, and many at the edges of a row or a tile.
  std::vector<int64_t> Labels(int64_t classes, int64_t rows);

  void Run(const Kernel& kernel) { backend_.Run(kernel); }

  template <class T>
  std::vector<T> Read(const T* data, int64_t count) {
    const Bytes bytes = backend_.Read(reinterpret_cast<const std::byte*>(data), count * sizeof(T));
    std::vector<T> values(count);
    if (count > 0) std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }

  // For what a digest cannot tell. Throws if the claim does not hold.
  void Expect(bool holds, const std::string& claim) const;

  // What was promised of each block, the arguments' too. It frees them.
  std::vector<Bytes> Finish();

 private:
  struct Block {
    std::byte* start;
    size_t size;
    Promise promise;
  };

  void* FloatsOf(DType type, int64_t count, double lowest, double highest);
  void* Place(Bytes contents, size_t alignment, Promise promise = Promise::kBits);

  const uint64_t seed_;
  std::mt19937_64 random_;
  const bool special_values_;
  Backend& backend_;
  std::vector<Block> blocks_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_TESTS_KERNELS_CASE_H_
