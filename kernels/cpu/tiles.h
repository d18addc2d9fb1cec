// Kernels compute on contiguous float32, at most a tile at a time. These convert other types and
// strides at the edges, in the L1 cache, so that no kernel is instantiated for each type.

#ifndef LOSSD_KERNELS_CPU_TILES_H_
#define LOSSD_KERNELS_CPU_TILES_H_

#include "kernels/cpu/vector.h"
#include "kernels/math/elements.h"
#include "kernels/primitives.h"

namespace lossd::kernels::LOSSD_ISA {

// The elements start, start + stride, ... of an array.
struct Slice {
  int64_t start;
  int64_t count;
  int64_t stride = 1;
};

void Widen(FloatsIn in, Slice slice, float* to);
// Of a slice without a stride.
void Widen(const Broadcast& in, Slice slice, float* to);
// The values must be canonical.
void Narrow(const float* from, FloatsOut out, Slice slice);

LOSSD_INLINE bool IsPlain(DType type, Slice slice) {
  return type == DType::kFloat32 && slice.stride == 1;
}

template <class Array>
LOSSD_INLINE const char* AddressOf(Array array, int64_t i) {
  return static_cast<const char*>(array.data) + i * ElementSize(array.type);
}

enum class Cache : uint8_t { kL1, kL2 };

template <Cache kCache = Cache::kL2, class Array>
LOSSD_INLINE void Prefetch(Array array, Slice slice) {
  // Past this much of a row, the hardware has noticed the stream.
  constexpr int64_t kMostBytes = 1024;
  const char* const address = AddressOf(array, slice.start);
  const int64_t bytes = Least(kMostBytes, slice.count * ElementSize(array.type));
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine)
    kCache == Cache::kL1 ? PrefetchToL1(address + offset) : PrefetchToL2(address + offset);
}

class TileReader {
 public:
  // The result is valid until the next call.
  LOSSD_INLINE const float* Read(FloatsIn in, Slice slice) {
    if (IsPlain(in.type, slice)) return static_cast<const float*>(in.data) + slice.start;
    Widen(in, slice, buffer_);
    return buffer_;
  }

  // For a tensor of `total` elements. Null if there are no values.
  LOSSD_INLINE const float* Read(const Broadcast& in, Slice slice, int64_t total) {
    if (in.values.data == nullptr) return nullptr;
    if (IsWhole(in, total)) return Read(in.values, slice);
    Widen(in, slice, buffer_);
    return buffer_;
  }

 private:
  alignas(kCacheLine) float buffer_[kTile];
};

// Takes a tile's results, and stores them when it goes out of scope. `out` may be unwanted.
class TileWriter {
 public:
  LOSSD_INLINE TileWriter(FloatsOut out, Slice slice) : out_(out), slice_(slice) {}
  TileWriter(const TileWriter&) = delete;
  TileWriter& operator=(const TileWriter&) = delete;
  LOSSD_INLINE ~TileWriter() {
    if (out_.data != nullptr && !IsPlain(out_.type, slice_)) Narrow(buffer_, out_, slice_);
  }

  // Where to put the values, which must be canonical. Null if `out` is unwanted.
  LOSSD_INLINE float* data() {
    if (out_.data == nullptr) return nullptr;
    return IsPlain(out_.type, slice_) ? static_cast<float*>(out_.data) + slice_.start : buffer_;
  }

 private:
  alignas(kCacheLine) float buffer_[kTile];
  FloatsOut out_;
  Slice slice_;
};

// Stores value(i, vector) over a slice of at most a tile. `out` must be wanted.
template <class Value>
LOSSD_INLINE void WriteTile(FloatsOut out, Slice slice, Value value) {
  TileWriter writer(out, slice);
  float* const to = writer.data();
  ForEachVector(slice.count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
    vector.Store(Canonical(Floats(value(i, vector))), to + i);
  });
}

// Calls body(first, count) for each tile of `total` elements.
template <class Body>
LOSSD_INLINE void ForEachTile(int64_t total, Body body) {
  for (int64_t first = 0; first < total; first += kTile) body(first, Least(kTile, total - first));
}

LOSSD_INLINE Slice TileOf(int64_t tile, int64_t total) {
  return {tile * kTile, Least(kTile, total - tile * kTile)};
}

}  // namespace lossd::kernels::LOSSD_ISA

#endif  // LOSSD_KERNELS_CPU_TILES_H_
