// A stable radix sort that allocates nothing. Its first pass is by the top digit, which leaves
// buckets that fit in a cache, and that threads can share. Their passes start at the lowest digit.

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "kernels/host_kernels.h"

namespace lossd::kernels {
namespace {

constexpr int kDigitBits = std::countr_zero(unsigned{SortBuckets::kCount});

int BitsBelow(int64_t bound) {
  return std::bit_width(static_cast<uint64_t>(std::max<int64_t>(bound - 1, 1)));
}

// An entry is a position. If its row fits in the bits above, no pass has to look that up.
class Entries {
 public:
  explicit Entries(const SortByRow& args)
      : rows_(args.rows),
        row_bits_(BitsBelow(args.row_count)),
        position_bits_(BitsBelow(args.count)),
        has_rows_(row_bits_ + position_bits_ < 64) {}

  int bits_below_top_digit() const { return std::max(row_bits_ - kDigitBits, 0); }

  int64_t At(int64_t position) const {
    return (has_rows_ ? rows_[position] << position_bits_ : 0) | position;
  }
  int64_t RowOf(int64_t entry) const { return has_rows_ ? entry >> position_bits_ : rows_[entry]; }
  int64_t PositionOf(int64_t entry) const { return entry & ((int64_t{1} << position_bits_) - 1); }

 private:
  const int64_t* rows_;
  int row_bits_;
  int position_bits_;
  bool has_rows_;
};

// Orders entry(0) to entry(count - 1) by one digit.
template <class Entry>
SortBuckets Pass(const Entries entries, int shift, int64_t count, Entry entry, int64_t* to) {
  const auto digit = [&](int64_t of) {
    return (entries.RowOf(of) >> shift) & (SortBuckets::kCount - 1);
  };
  SortBuckets buckets = {};
  int64_t* const next = buckets.starts + 1;  // Each ends at the start of the next.
  for (int64_t i = 0; i < count; ++i) ++next[digit(entry(i))];
  std::exclusive_scan(next, next + SortBuckets::kCount, next, int64_t{0});
  for (int64_t i = 0; i < count; ++i) {
    const int64_t moved = entry(i);
    to[next[digit(moved)]++] = moved;
  }
  return buckets;
}

}  // namespace

SortBuckets Deal(const SortByRow& args) {
  const Entries entries(args);
  return Pass(
      entries, entries.bits_below_top_digit(), args.count, [=](int64_t i) { return entries.At(i); },
      args.spare);
}

void Run(const SortByRow& args, const SortBuckets& dealt, Range buckets) {
  constexpr int64_t kMostCompared = 24;  // So few cost less than a pass's counts.
  const Entries entries(args);
  for (int64_t bucket = buckets.begin; bucket < buckets.end; ++bucket) {
    const int64_t first = dealt.starts[bucket];
    const int64_t count = dealt.starts[bucket + 1] - first;
    int64_t* from = args.spare + first;
    int64_t* to = args.order + first;
    if (count <= kMostCompared) {
      std::ranges::sort(from, from + count, {},
                        [&](int64_t entry) { return std::pair(entries.RowOf(entry), entry); });
    } else {
      for (int shift = 0; shift < entries.bits_below_top_digit(); shift += kDigitBits) {
        Pass(entries, shift, count, [=](int64_t i) { return from[i]; }, to);
        std::swap(from, to);
      }
    }
    std::transform(from, from + count, args.order + first,
                   [=](int64_t entry) { return entries.PositionOf(entry); });
  }
}

}  // namespace lossd::kernels
