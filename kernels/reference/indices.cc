#include "kernels/math/indices.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "kernels/host_kernels.h"
#include "kernels/math/bags.h"
#include "kernels/math/elements.h"

namespace lossd::kernels {

void RecordBad(int64_t* first_bad, int64_t position) {
  int64_t seen = __atomic_load_n(first_bad, __ATOMIC_RELAXED);
  while (position < seen && !__atomic_compare_exchange_n(first_bad, &seen, position, /*weak=*/true,
                                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

void Run(const WidenIndices& args, Range elements) {
  const WidenIndices local = args;  // A copy, which the stores below cannot alias.
  const auto widen = [&](IndicesIn in) LOSSD_LOOP_BODY {
    for (int64_t i = elements.begin; i < elements.end; ++i) {
      const int64_t index = Load(in, i);
      const bool is_good = Allows(local, index);
      if (!is_good) [[unlikely]]
        RecordBad(local.first_bad, i);
      local.out[i] = is_good ? Shifted(local, index) : 0;
    }
  };
  // The usual type gets a loop of its own, with no dispatch inside.
  local.in.type == DType::kInt64 ? widen({local.in.data, DType::kInt64}) : widen(local.in);
}

void Run(const OffsetsToBounds& args) {
  int64_t previous = 0;
  args.bounds[args.bags] = args.total;
  for (int64_t i = 0; i < args.count; ++i) {
    const int64_t offset = Load(args.offsets, i);
    if (!Allows(args, i, offset, previous)) return RecordBad(args.first_bad, i);
    args.bounds[i] = previous = offset;
  }
}

void Run(const ResetBounds& args) {
  if (*args.first_bad == kNoneBad) return;
  std::fill_n(args.bounds, args.bags, 0);
  args.bounds[args.bags] = args.total;
}

void Run(const Scan& args) {
  int64_t sum = 0;
  args.out[0] = 0;
  for (int64_t i = 0; i < args.count; ++i) {
    const int64_t length = Load(args.lengths, i);
    if (length < 0 || length > args.limit - sum) return RecordBad(args.first_bad, i);
    args.out[i + 1] = sum += length;
  }
  if (args.must_reach_limit && sum < args.limit && args.count > 0) {
    RecordBad(args.first_bad, args.count - 1);
  }
}

// A radix sort, least significant digit first, which is stable and allocates nothing.
void Run(const SortByRow& args) {
  constexpr int kDigitBits = 11;
  constexpr int64_t kDigits = 1 << kDigitBits;
  const int64_t passes = CeilDiv(std::bit_width(static_cast<uint64_t>(args.row_count)), kDigitBits);
  int64_t* from = args.order;
  int64_t* to = args.spare;
  if (passes % 2 == 1) std::swap(from, to);  // So that the last pass writes `order`.
  std::iota(from, from + args.count, int64_t{0});
  for (int pass = 0; pass < passes; ++pass) {
    const auto digit = [&](int64_t position) {
      return (args.rows[position] >> (pass * kDigitBits)) & (kDigits - 1);
    };
    int64_t next[kDigits] = {};
    for (int64_t i = 0; i < args.count; ++i) ++next[digit(i)];
    std::exclusive_scan(next, next + kDigits, next, int64_t{0});
    for (int64_t i = 0; i < args.count; ++i) to[next[digit(from[i])]++] = from[i];
    std::swap(from, to);
  }
}

void Run(const NumberRows& args, Range sorted_positions) {
  for (int64_t i = sorted_positions.begin; i < sorted_positions.end; ++i) NumberPosition(args, i);
}

void Run(const CountBelow& args) { SearchAndCount(args); }

}  // namespace lossd::kernels
