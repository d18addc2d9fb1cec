// Copies a product's operands into panels, in the order in which its inner loop reads them.

#ifndef LOSSD_KERNELS_CPU_PRODUCT_PACKING_H_
#define LOSSD_KERNELS_CPU_PRODUCT_PACKING_H_

#include "kernels/cpu/tiles.h"
#include "kernels/host_kernels.h"

namespace lossd::kernels::LOSSD_ISA {

// A block of an operand. Its lines are rows of the left one, or columns of the right one.
struct OperandBlock {
  FloatsIn values;
  int64_t line_stride;
  int64_t depth_stride;
  Range lines;
  Range depth;
};

// Loads 4 floats from every fourth line, into the 128-bit blocks of a vector.
template <class Tag>
LOSSD_INLINE hn::Vec<Tag> LoadQuads(Tag tag, const float* const* lines, int64_t k) {
  constexpr size_t kCount = hn::MaxLanes(Tag());
  if constexpr (kCount == 4) {
    return hn::LoadU(tag, lines[0] + k);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, LoadQuads(half, lines + kCount / 2, k), LoadQuads(half, lines, k));
  }
}

// to[k * kWidth + line] = lines[line][k], for as many lines as `Tag` has lanes.
template <int kWidth, class Tag>
LOSSD_INLINE void Transpose(Tag tag, const float* const* lines, int64_t depth, float* to) {
  const hn::Repartition<uint64_t, Tag> pairs;
  int64_t k = 0;
  for (; k + 4 <= depth; k += 4) {
    const auto a = LoadQuads(tag, lines, k);
    const auto b = LoadQuads(tag, lines + 1, k);
    const auto c = LoadQuads(tag, lines + 2, k);
    const auto d = LoadQuads(tag, lines + 3, k);
    const auto store_two = [&](auto ab, auto cd, float* at) LOSSD_LOOP_BODY {
      const auto left = hn::BitCast(pairs, ab);
      const auto right = hn::BitCast(pairs, cd);
      hn::StoreU(hn::BitCast(tag, hn::InterleaveLower(pairs, left, right)), tag, at);
      hn::StoreU(hn::BitCast(tag, hn::InterleaveUpper(pairs, left, right)), tag, at + kWidth);
    };
    store_two(hn::InterleaveLower(tag, a, b), hn::InterleaveLower(tag, c, d), to + k * kWidth);
    store_two(hn::InterleaveUpper(tag, a, b), hn::InterleaveUpper(tag, c, d),
              to + (k + 2) * kWidth);
  }
  for (; k < depth; ++k) {
    for (size_t line = 0; line < hn::MaxLanes(tag); ++line) to[k * kWidth + line] = lines[line][k];
  }
}

// Where line `line` of a packed block starts.
template <int kWidth>
LOSSD_INLINE int64_t PanelOffset(int64_t line, int64_t depth) {
  return line / kWidth * kWidth * depth + line % kWidth;
}

// For an operand whose lines are contiguous.
template <int kWidth>
void PackAlongLines(const OperandBlock& block, float* panels) {
  constexpr int kGroup = kWidth < kLanes ? kWidth : kLanes;
  const int64_t count = block.lines.end - block.lines.begin;
  const int64_t depth = block.depth.end - block.depth.begin;
  TileReader readers[kGroup];
  for (int64_t first = 0; first < count; first += kGroup) {
    const float* lines[kGroup];
    for (int i = 0; i < kGroup; ++i) {
      // Lines past the end repeat the last one. Their results are never stored.
      const int64_t start = (block.lines.begin + first + i) * block.line_stride + block.depth.begin;
      lines[i] = first + i < count ? readers[i].Read(block.values, {start, depth}) : lines[i - 1];
    }
    Transpose<kWidth>(hn::CappedTag<float, kGroup>(), lines, depth,
                      panels + PanelOffset<kWidth>(first, depth));
  }
}

// Panels often lie a power of two apart, and so evict each other from the cache. So each gets a
// whole cache line at a time, from `kSteps` steps of the depth.
template <int kWidth, int kSteps>
LOSSD_INLINE void PackSteps(const OperandBlock& block, int64_t k, float* panels) {
  constexpr int kGroup = kWidth < kLanes ? kWidth : kLanes;
  constexpr int64_t kStepsAhead = 8;
  const hn::CappedTag<float, kGroup> group;
  const int64_t count = block.lines.end - block.lines.begin;
  const int64_t depth = block.depth.end - block.depth.begin;
  const int64_t size = ElementSize(block.values.type);
  TileReader readers[kSteps];
  const float* values[kSteps];
  for (int step = 0; step < kSteps; ++step) {
    const int64_t start =
        block.lines.begin * block.line_stride + (block.depth.begin + k + step) * block.depth_stride;
    const char* const ahead = AddressOf(block.values, start + kStepsAhead * block.depth_stride);
    for (int64_t at = 0; at < count * size; at += kCacheLine) PrefetchToL2(ahead + at);
    values[step] = readers[step].Read(block.values, {start, count, block.line_stride});
  }
  const auto place = [&](int64_t line, int64_t step) {
    return panels + (k + step) * kWidth + PanelOffset<kWidth>(line, depth);
  };
  int64_t line = 0;
  for (; line + kGroup <= count; line += kGroup) {
    LOSSD_UNROLL
    for (int step = 0; step < kSteps; ++step)
      hn::StoreU(hn::LoadU(group, values[step] + line), group, place(line, step));
  }
  for (; line % kGroup != 0 || line < count; ++line) {
    for (int step = 0; step < kSteps; ++step)
      *place(line, step) = line < count ? values[step][line] : 0.0F;
  }
}

template <int kWidth>
void PackAcrossLines(const OperandBlock& block, float* panels) {
  constexpr int kLineFloats = kCacheLine / sizeof(float);
  constexpr int kSteps = kWidth < kLineFloats ? kLineFloats / kWidth : 1;
  const int64_t depth = block.depth.end - block.depth.begin;
  int64_t k = 0;
  for (; k + kSteps <= depth; k += kSteps) PackSteps<kWidth, kSteps>(block, k, panels);
  for (; k < depth; ++k) PackSteps<kWidth, 1>(block, k, panels);
}

// Packs at most a tile of lines into panels of `kWidth` lines, each laid out as [depth][kWidth].
template <int kWidth>
void Pack(const OperandBlock& block, float* panels) {
  if (block.depth_stride == 1) {
    PackAlongLines<kWidth>(block, panels);
  } else {
    PackAcrossLines<kWidth>(block, panels);
  }
}

}  // namespace lossd::kernels::LOSSD_ISA

#endif  // LOSSD_KERNELS_CPU_PRODUCT_PACKING_H_
